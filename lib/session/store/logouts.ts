// Every way in which a session ends. Each is a deletion, which the process repeats after an outage or a failover. So each
// remembers what it ended, or else when it was asked for, and a repeat spares the sessions that began later.
import type { Keys } from '../../redis/batch'
import type { EvalScript } from '../../redis/deletions'
import { Log } from '../../redis/log'
import type { ScopedClient } from '../../redis/scoped-client'
import { defineScript } from '../../redis/script'
import { publisher } from '../../shared/events'
import { getOrAdd } from '../../shared/maps'
import { performance } from '../../shared/timers'
import { traced } from '../../shared/tracing'
import type { Group } from './groups'
import type { Indexes, Member } from './indexes'
import { type Device, type EndOptions, type Header, type Records, userOf } from './records'
import { MAX_COOKIE_AGE_MS, MAX_SLACK_MS } from './timeouts'
import { ALL_SLOTS, countLogout, type Slot, slotOf, type Versions } from './versions'

export const publishRevoked = publisher('express-redis-kit:session:revoked')

/** What the log calls a session, for those who watch it. */
export function subjectsOf(id: string | undefined, devices: (Device | undefined)[]): string[] {
  const owners = devices.flatMap((device) => (device ? `user:${device.user || device.handle}` : []))
  return [...new Set(id === undefined ? owners : [`id:${id}`, ...owners])]
}

/**
 * KEYS: a group's mark. ARGV: the time of its logout or '' for now, the mark's least TTL.
 * Returns Redis's time. The mark holds the time of the group's latest logout.
 */
const markScript = defineScript<number>(
  `local key, time = KEYS[1], tonumber(ARGV[1]) or now()
  local ttl = int(math.max(tonumber(ARGV[2]), redis.call('PTTL', key)))
  -- After PEXPIRE, a full Redis accepts the write.
  redis.call('PEXPIRE', key, ttl)
  redis.call('SET', key, int(math.max(time, tonumber(redis.pcall('GET', key)) or 0)), 'PX', ttl)
  return now()`,
  { idempotent: true },
)

/** KEYS: any key of the server to ask. Returns its time. */
const timeScript = defineScript<number>('return now()', { idempotent: true })

const MAX_CLOCK_TRIES = 5
const PROMPT_REPLY_MS = 3

/** One run of a logout. In a repeat, `askedAt` is when the app asked for it, on Redis's clock. */
type Run<Result> = (evalScript: EvalScript, askedAt?: number) => Promise<Result>

export class Logouts {
  readonly log: Log

  constructor(
    private readonly redis: ScopedClient,
    private readonly parts: { records: Records; indexes: Indexes; versions: Versions },
    private readonly replicas: number | undefined,
  ) {
    this.log = new Log(redis, redis.key('sl2', 'logouts'))
  }

  /**
   * Ends the session with this id, and its device. `known` is the header that a request saw, for a record that is gone.
   * Without it, an id that has just been replaced stands for its successor. Resolves with the session's user, if any.
   */
  async endSession(
    id: string,
    known: Header | undefined,
    options: EndOptions = {},
    waitsForReplicas = true,
  ): Promise<string | undefined> {
    const { records, indexes } = this.parts
    const headers = known ? [known] : []
    const slots = new Set(known?.device && [slotOf(known.device)])
    const keys: Keys = [records.key(id), ...indexes.entriesOf({ device: known?.device }).map(({ key }) => key)]
    let { createdBy } = options
    const run: Run<void> = async (evalScript, askedAt) => {
      const ended = await records.end(
        evalScript,
        id,
        askedAt ? { createdBy: createdBy ?? askedAt, sparesMarker: true } : options,
      )
      createdBy ??= ended?.createdAt ?? 0
      if (ended) headers.unshift(known ? ended : { ...ended, device: ended.device ?? ended.marker?.successor })
      const entries = new Map(
        headers.flatMap((header) => indexes.entriesOf(header)).map((entry) => [entry.field, entry]),
      )
      await Promise.all(Array.from(entries.values(), ({ key, field }) => indexes.remove(key, [field], evalScript)))
      const devices = headers.flatMap(({ device }) => device ?? [])
      for (const device of devices) slots.add(slotOf(device))
      await this.#announce(evalScript, slots, subjectsOf(id, devices))
    }
    await this.#run(keys, slots, run, () => waitsForReplicas)
    return userOf(headers[0])
  }

  /** Resolves with whether the device was still listed. */
  @traced('session.revoke')
  async endDevice(device: Device, reason: 'sign-out' | 'revoke'): Promise<boolean> {
    const { indexes } = this.parts
    const { key, field } = indexes.entryOf(device)
    const slots = [slotOf(device)]
    const { removed, live } = await this.#run([key], slots, async (evalScript) => {
      const result = await indexes.remove(key, [field], evalScript)
      await this.#announce(evalScript, slots, subjectsOf(undefined, [device]))
      return result
    })
    // An entry can look expired while its session is valid, since a full Redis does not slide it.
    const wasListed = reason === 'revoke' ? live > 0 : removed > 0
    if (wasListed && device.user) publishRevoked({ reason, user: device.user })
    return wasListed
  }

  /** Ends a user's oldest sessions if the sign-in of `newest` took the user over `maxDevices`. */
  async trim(newest: Device, maxDevices: number): Promise<void> {
    const { indexes } = this.parts
    const { key } = indexes.entryOf(newest)
    const slots = new Set<Slot>()
    let handles: string[] | undefined
    const run: Run<void> = async (evalScript) => {
      if (handles) await indexes.remove(key, handles, evalScript)
      else handles = await indexes.trim(newest, maxDevices, evalScript)
      if (handles.length) await this.#announce(evalScript, slots.add(slotOf(newest)), subjectsOf(undefined, [newest]))
    }
    await this.#run([key], slots, run, () => slots.size > 0)
    if (slots.size) publishRevoked({ reason: 'maxPerUser', user: newest.user })
  }

  /** Ends a group's sessions a page at a time, but for the device `keptHandle`. Resolves with how many it ended. */
  async endGroup(group: Group, keptHandle: string | undefined): Promise<number> {
    const { indexes, records } = this.parts
    // A session may have a timeout of its own, so the mark lasts as long as any cookie can.
    const markMs = Math.max(records.appTimeouts.idle, MAX_COOKIE_AGE_MS)
    const isUser = group.name === undefined
    const slots = new Set(isUser ? [slotOf({ user: group.value, handle: '' })] : ALL_SLOTS)
    const pages: Member[][] = []
    /** What began from this time on, a finished scan has either found or left to live. */
    let scannedAt = Number.POSITIVE_INFINITY
    return this.#run([indexes.keyOf(group)], slots, async (evalScript, askedAt) => {
      let count = 0
      const markedAt = await evalScript(markScript, [this.markKey(group)], [askedAt ?? '', markMs])
      for (const page of pages) await this.#endMembers(evalScript, group, page)
      // A repeat scans too, since a new master may list sessions that the old one did not.
      for await (const members of indexes.scan(group, evalScript)) {
        const page = members.filter(
          ({ field, createdAt }) =>
            field !== keptHandle && createdAt <= (askedAt ?? createdAt) && createdAt < scannedAt,
        )
        if (page.length) pages.push(page)
        count += await this.#endMembers(evalScript, group, page)
      }
      scannedAt = Math.min(scannedAt, markedAt)
      // An index that is missing or new may have been evicted, and processes may still trust sessions that it listed
      // before. Only an older one is sure to list them all, so that the other users' versions can stay.
      if (!isUser && pages.some((page) => page.some(({ ageMs }) => ageMs > MAX_SLACK_MS))) {
        slots.clear()
        for (const member of pages.flat()) if (slots.size < ALL_SLOTS.length) slots.add(slotOf(deviceOf(group, member)))
      }
      // A user's sessions in the old store of a migration are in no index.
      await this.#announce(evalScript, slots, isUser ? [`user:${group.value}`] : [])
      return count
    })
  }

  /**
   * Whether one of the groups was logged out at or after `time`. A logout reaches a session through an index, so a
   * session that an index has yet to list must ask this, once it is listed.
   */
  async cameAfter(time: number, groups: Group[]): Promise<boolean> {
    const [first, ...others] = groups.map((group) => this.markKey(group))
    const marks = first ? await this.redis.mgetText([first, ...others]) : []
    return marks.some((mark) => mark !== null && Number(mark) >= time)
  }

  /** Tells watchers of a change that is no logout. Never rejects, since their periodic check finds it too. */
  tellWatchers(subjects: string[], evalScript?: EvalScript): Promise<void> {
    return this.log.append(subjects, evalScript).catch(this.redis.report)
  }

  markKey({ name, value }: Group): string {
    return name === undefined ? this.redis.key('sx1', value) : this.redis.key('sx1', value, name)
  }

  /** A device's own entry goes first, so that a second try still finds the devices that the first did not reach. */
  async #endMembers(evalScript: EvalScript, group: Group, members: Member[]): Promise<number> {
    const { indexes } = this.parts
    const devices = members.map((member) => deviceOf(group, member))
    const handlesByKey = new Map<string, Set<string>>()
    for (const device of devices)
      getOrAdd(handlesByKey, indexes.entryOf(device).key, () => new Set()).add(device.handle)
    const results = await Promise.all(
      Array.from(handlesByKey, ([key, own]) => indexes.remove(key, [...own], evalScript)),
    )
    if (group.name !== undefined) {
      const fields = members.map(({ field }) => field)
      await indexes.remove(indexes.keyOf(group), fields, evalScript)
      await this.tellWatchers(subjectsOf(undefined, devices), evalScript)
    }
    return results.reduce((count, { live }) => count + live, 0)
  }

  /** The last step of a logout, after which no process trusts what it knew of the sessions. */
  async #announce(evalScript: EvalScript, slots: Iterable<Slot>, subjects: string[]): Promise<void> {
    await Promise.all([this.parts.versions.delete(slots, evalScript), this.tellWatchers(subjects, evalScript)])
  }

  /** `keys` are those whose readers must wait for a repeat. `slots` may grow or shrink while the logout runs. */
  async #run<Result>(
    keys: Keys,
    slots: Iterable<Slot>,
    logout: Run<Result>,
    waitsForReplicas = () => true,
  ): Promise<Result> {
    const { redis, replicas } = this
    const startedAt = performance.now()
    const repeat = async (evalScript: EvalScript) => {
      const askedAt = await toRedisTime(startedAt, evalScript, keys[0])
      return logout(evalScript, askedAt).finally(() => countLogout(slots))
    }
    const result = await redis.runDeletion(
      keys,
      (evalScript) => logout(evalScript).finally(() => countLogout(slots)),
      repeat,
    )
    if (!replicas || !waitsForReplicas()) return result
    const versionKeys = Array.from(slots, (slot) => this.parts.versions.key(slot))
    for (const key of [...keys, ...(versionKeys.length > 2 ? redis.keyOnEachShard() : versionKeys)])
      await redis.waitForReplicas(key, replicas)
    return result
  }
}

/**
 * A past moment of this process on Redis's clock. The call's delay makes that late, so no earlier session is spared. But
 * it ends the sessions from just after the moment, so after a slow call Redis is asked again.
 */
async function toRedisTime(moment: number, evalScript: EvalScript, key: string): Promise<number> {
  let best = Number.POSITIVE_INFINITY
  for (let tries = 0; tries < MAX_CLOCK_TRIES; tries++) {
    const sentAt = performance.now()
    best = Math.min(best, (await evalScript(timeScript, [key])) - Math.floor(sentAt - moment))
    if (performance.now() - sentAt < PROMPT_REPLY_MS) break
  }
  return best
}

function deviceOf({ name, value }: Group, { field, detail }: Member): Device {
  if (name === undefined) return { user: value, handle: field }
  const [handle = field, ...user] = detail.split('\n')
  return { user: user.join('\n'), handle }
}
