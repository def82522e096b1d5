// An index is a hash that lists sessions: those of one user, or those that share a value of one of the app's `indexes`.
// A session is valid only while every index that its header names lists it, and a save never lists it there again. So
// removing an entry ends a session for good, and an evicted index signs people out but never in.
import type { EvalScript } from '../../redis/deletions'
import type { ScopedClient } from '../../redis/scoped-client'
import { defineScript } from '../../redis/script'
import type { Group } from './groups'
import type { Device, Header } from './records'
import { slackOf } from './timeouts'

export interface Entry {
  key: string
  field: string
}

/** An entry as a scan finds it. */
export interface Member {
  field: string
  createdAt: number
  seenAt: number
  ageMs: number
  isLive: boolean
  /** In a user's index, the address and the user agent on a line each. In any other, the handle and the user. */
  detail: string
}

/** Ends the detail of a device that has had more than one session id. */
const SHARED = '\\n+'

// An entry is `createdAt,seenAt,expiresAt,detail`.
const setup = `
  -- An index and its entries are kept this much longer than their sessions, which would otherwise end too early.
  local GRACE_MS = 5000
  -- A corrupt entry has no createdAt, and counts as expired.
  local function parseEntry(entry)
    local createdAt, seenAt, expiresAt, detail = string.match(entry or '', '^(%d+),(%d+),(%d+),(.*)')
    return tonumber(createdAt), tonumber(seenAt), tonumber(expiresAt) or 0, detail
  end
  -- Runs a command that reads a hash. A key of another type is deleted, and so reads as an empty index.
  local function readHash(command, key, ...)
    local reply = redis.pcall(command, key, ...)
    if type(reply) ~= 'table' or not reply.err then return reply end
    if not string.find(reply.err, 'WRONGTYPE') then error(reply) end
    redis.call('UNLINK', key)
    return redis.call(command, key, ...)
  end
  -- ARGV of both writers: the field, the time at which the session ends at the latest or 0, its TTL, a detail.
  local function writeEntry(call, key, ARGV, createdAt, detail)
    -- Calls without an end share their ARGV, and so these figures.
    if ARGV[2] ~= '0' or ARGV.endsAt ~= '0' then
      local ttl = tonumber(ARGV[3])
      if ARGV[2] ~= '0' then ttl = math.max(0, math.min(ttl, tonumber(ARGV[2]) - now())) end
      ARGV.endsAt, ARGV.keyTtl, ARGV.times = ARGV[2], ttl + GRACE_MS, string.format(',%.0f,%.0f,', now(), now() + ttl)
      ARGV.keyTtlText = int(ARGV.keyTtl)
    end
    local isNew = call('HSET', key, ARGV[1], createdAt .. ARGV.times .. detail)
    if redis.call('PTTL', key) < ARGV.keyTtl then call('PEXPIRE', key, ARGV.keyTtlText) end
    return isNew
  end`

/** KEYS: the index. ARGV: see `writeEntry`. Returns 1 if the entry is new, else 0. */
const addScript = defineScript<0 | 1>(
  `local key = KEYS[1]
  local sample = readHash('HRANDFIELD', key, '8', 'WITHVALUES')
  local isNew = writeEntry(redis.call, key, ARGV, int(now()), ARGV[4])
  -- Each new entry drops the expired ones of a small random sample, so that they cannot pile up.
  for i = 1, #sample, 2 do
    local _, _, expiresAt = parseEntry(sample[i + 1])
    if expiresAt + GRACE_MS < now() and sample[i] ~= ARGV[1] then redis.call('HDEL', key, sample[i]) end
  end
  return isNew`,
  { setup },
)

/**
 * KEYS: the index. ARGV: see `writeEntry`, with a CheckMode for the detail.
 * Returns 1 if the entry is there, else nil. A write that Redis refuses is left out, since the session is valid anyway.
 */
const checkScript = defineScript<1 | null>(
  `local key, mode = KEYS[1], ARGV[4]
  local createdAt, detail = string.match(readHash('HGET', key, ARGV[1]) or '', '^(%d+),%d+,%d+,(.*)')
  if not createdAt then return false end
  if mode == 'share' and string.sub(detail, -2) ~= '${SHARED}' then detail = detail .. '${SHARED}' end
  if mode ~= 'read' then writeEntry(redis.pcall, key, ARGV, createdAt, detail) end
  return 1`,
  { setup, distinct: 2, idempotent: true },
)

/** KEYS: the index. ARGV: the fields. Returns how many entries it removed, and how many of those had not expired. */
const removeScript = defineScript<[removed: number, live: number]>(
  `local key, live = KEYS[1], 0
  for _, field in ipairs(ARGV) do
    local _, _, expiresAt = parseEntry(readHash('HGET', key, field))
    if expiresAt >= now() then live = live + 1 end
  end
  return { redis.call('HDEL', key, unpack(ARGV)), live }`,
  { setup },
)

/** KEYS: a user's index. ARGV: a handle. Removes the entry unless its device may live on under another id. */
const removeUnsharedScript = defineScript(
  `local entry = readHash('HGET', KEYS[1], ARGV[1])
  if entry and string.sub(entry, -2) ~= '${SHARED}' then redis.call('HDEL', KEYS[1], ARGV[1]) end`,
  { setup, idempotent: true },
)

/**
 * KEYS: a user's index. ARGV: the handle of a new sign-in, how many entries may stay.
 * Returns the handles of the unexpired entries that it removed.
 */
const trimScript = defineScript<string[]>(
  `local key, newHandle, maxEntries = KEYS[1], ARGV[1], tonumber(ARGV[2])
  if readHash('HLEN', key) <= maxEntries then return {} end
  local signedInAt = parseEntry(redis.call('HGET', key, newHandle)) or 0
  local fields, liveCount, older, removed = redis.call('HGETALL', key), 0, {}, {}
  for i = 1, #fields, 2 do
    local handle = fields[i]
    local createdAt, _, expiresAt = parseEntry(fields[i + 1])
    if expiresAt < now() then redis.call('HDEL', key, handle)
    else
      liveCount = liveCount + 1
      -- A later sign-in stays, and trims the index itself. A time in the future only means that the clock was set back.
      local isLater = createdAt > signedInAt and createdAt <= now()
      if handle ~= newHandle and not isLater then older[#older + 1] = { handle = handle, createdAt = createdAt } end
    end
  end
  table.sort(older, function(one, other) return one.createdAt < other.createdAt end)
  for i = 1, math.min(#older, liveCount - maxEntries) do
    redis.call('HDEL', key, older[i].handle)
    removed[i] = older[i].handle
  end
  return removed`,
  { setup },
)

/** KEYS: the index. ARGV: an HSCAN cursor. Returns the next cursor, the fields and entries of a page, and the time. */
const scanScript = defineScript<[cursor: string, page: string[], now: number]>(
  `local reply = readHash('HSCAN', KEYS[1], ARGV[1], 'COUNT', '250')
  return { reply[1], reply[2], now() }`,
  { setup, idempotent: true },
)

/** `'slide'` extends the entry's expiry. `'share'` also notes that the device is getting another session id. */
export type CheckMode = 'read' | 'slide' | 'share'

type Listed = Pick<Header, 'device' | 'indexed'>

export class Indexes {
  readonly #evalScript: EvalScript

  constructor(private readonly redis: ScopedClient) {
    this.#evalScript = redis.evalScript.bind(redis)
  }

  keyOf({ name, value }: Group): string {
    return name === undefined ? this.redis.key('u1', value) : this.redis.key('si1', value, name)
  }

  entryOf({ user, handle }: Device): Entry {
    return { key: user ? this.keyOf({ value: user }) : this.redis.key('sa1', handle), field: handle }
  }

  /** The device's entry comes first. Those that `other` has too are left out. */
  entriesOf({ device, indexed = [] }: Listed, other?: Listed): Entry[] {
    if (!device) return []
    const entries = indexed.map(([name, value, field]) => ({ key: this.keyOf({ name, value }), field }))
    const shared = other ? [other.device?.handle, ...(other.indexed ?? []).map(([, , field]) => field)] : []
    return [this.entryOf(device), ...entries].filter(({ field }) => !shared.includes(field))
  }

  /**
   * Adds the entries that `header` has and `before` lacks, and resolves with those that were not there yet. `ttlMs` is for
   * a session that brings its remaining lifetime.
   */
  async add(header: Header, before: Listed, client: string, ttlMs?: number): Promise<Entry[]> {
    const { handle, user } = header.device ?? {}
    const entries = this.entriesOf(header, before)
    const adds = entries.map(({ key, field }) => {
      const detail = field === handle ? client : `${handle}\n${user}`
      return this.redis.evalScript(addScript, [key], [field, endOf(header), ttlOf(header, ttlMs), detail])
    })
    const areNew = await Promise.all(adds)
    return entries.filter((_, index) => areNew[index])
  }

  /** Resolves with whether all the header's entries are there. */
  check(header: Header, mode: CheckMode): Promise<boolean> {
    if (header.device && !header.indexed) return this.#check(this.entryOf(header.device), header, mode).then(Boolean)
    const checks = this.entriesOf(header).map((entry, index) =>
      this.#check(entry, header, index && mode === 'share' ? 'slide' : mode),
    )
    return Promise.all(checks).then((found) => found.every(Boolean))
  }

  #check({ key, field }: Entry, header: Header, mode: CheckMode): Promise<1 | null> {
    return this.redis.evalScript(checkScript, [key], [field, endOf(header), ttlOf(header), mode])
  }

  async remove(
    key: string,
    fields: string[],
    evalScript = this.#evalScript,
  ): Promise<{ removed: number; live: number }> {
    const [removed, live] = fields.length ? await evalScript(removeScript, [key], fields) : [0, 0]
    return { removed, live }
  }

  /** Tidies up entries that no record names. They end no session, so a failure is only reported. */
  async discard(entries: Entry[]): Promise<void> {
    await Promise.all(entries.map(({ key, field }) => this.remove(key, [field]))).catch(this.redis.report)
  }

  /** For a device whose record has been evicted. */
  async discardUnshared(device: Device): Promise<void> {
    const { key, field } = this.entryOf(device)
    await this.redis.evalScript(removeUnsharedScript, [key], [field]).catch(this.redis.report)
  }

  /** Removes the user's oldest entries, of those before `newest`. Resolves with their handles. */
  trim(newest: Device, maxEntries: number, evalScript: EvalScript): Promise<string[]> {
    return evalScript(trimScript, [this.entryOf(newest).key], [newest.handle, maxEntries])
  }

  /** Yields a few hundred entries at a time. Like HSCAN, it may yield one twice. */
  async *scan(group: Group, evalScript = this.#evalScript): AsyncIterable<Member[]> {
    let cursor = '0'
    do {
      const [next, page, now] = await evalScript(scanScript, [this.keyOf(group)], [cursor])
      yield Array.from({ length: page.length / 2 }, (_, n) =>
        parseMember(page[2 * n] ?? '', page[2 * n + 1] ?? '', now),
      )
      cursor = next
    } while (cursor !== '0')
  }
}

/** When the session ends at the latest, or 0. */
function endOf({ createdAt, timeouts: { absolute } }: Header): number {
  return createdAt && absolute ? createdAt + absolute : 0
}

function ttlOf({ timeouts: { idle, absolute } }: Header, ttlMs = idle + slackOf(idle)): number {
  return absolute ? Math.min(ttlMs, absolute) : ttlMs
}

function parseMember(field: string, entry: string, now: number): Member {
  const [, created = 0, seen = 0, expires = 0, detail = ''] = /^(\d+),(\d+),(\d+),(.*)/s.exec(entry) ?? []
  const createdAt = Number(created)
  return { field, createdAt, seenAt: Number(seen), ageMs: now - createdAt, isLive: Number(expires) >= now, detail }
}
