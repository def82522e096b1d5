import type { KitError } from '../../shared/errors'
import type { StoreSettings } from '../options'
import { type Group, groupsOf, withoutEntries } from '../store/groups'
import type { CheckMode } from '../store/indexes'
import { subjectsOf } from '../store/logouts'
import type { Known } from '../store/reader'
import type { Content, Device, EndOptions, Header, Loaded, Stored, Swap } from '../store/records'
import { type Draft, SessionStore } from '../store/store'
import { slackOf } from '../store/timeouts'
import type { SessionInfo } from '../types'
import { deriveDevice, toOldData } from './convert'
import { Mover, tooSlowError } from './mover'
import type { Source } from './source'

const SCAN_PAGE_SIZE = 1000
const MAX_PARALLEL_LOGOUTS = 100

export function openStore(settings: StoreSettings, appMaxAge: number | null = null): SessionStore {
  const source = settings.migrateFrom
  return source ? new MigratingStore(settings, appMaxAge, source) : new SessionStore(settings, appMaxAge)
}

/** A session in the old store has no record, and so no header line. No index lists it. */
function isUnmoved({ line }: Stored): boolean {
  return line === ''
}

/**
 * The store of an app that has `migrateFrom`. A session that Redis lacks is looked for in the old store. A logout goes
 * there first, so that it cannot miss a session that is moved meanwhile, and then to Redis even if the old store fails.
 */
class MigratingStore extends SessionStore {
  override readonly acceptsUnsigned: boolean
  override readonly isShared: boolean
  readonly #mover: Mover

  constructor(
    settings: StoreSettings,
    appMaxAge: number | null,
    private readonly source: Source,
  ) {
    super(settings, appMaxAge)
    this.acceptsUnsigned = source.unsigned ?? false
    this.isShared = source.writes !== undefined
    this.#mover = new Mover(this, source)
  }

  override async read(id: string, slides: boolean, known?: Known): Promise<Loaded | undefined> {
    const record = await super.read(id, slides, known)
    if (record) return record
    const [old] = await this.source.get([id])
    const { session, error } = old ? this.#mover.convert(old) : {}
    const { writes } = this.source
    if (error) this.redis.report(error)
    if (session && !writes) await this.#mover.move([id], this.redis.report)
    else if (session && writes && !(await this.#mover.wasMoved(id))) {
      const { idle } = session.header.timeouts
      if (slides && (old?.ttlMs ?? idle) < idle) await writes.slide(id, idle + slackOf(idle))
      return session
    }
    // Redis is read even if the old store had nothing, because another instance may just have moved the session.
    return super.read(id, slides)
  }

  override async isListed(stored: Stored, mode?: CheckMode): Promise<boolean> {
    return isUnmoved(stored) || super.isListed(stored, mode)
  }

  override async create(id: string, draft: Draft): Promise<Stored> {
    const { writes } = this.source
    if (!writes) return super.create(id, draft)
    this.notes.see(draft.user !== undefined)
    const revision = await writes.create(id, toOldData(draft), draft.header.timeouts.idle)
    if (revision !== undefined) return this.#toUnmoved(id, draft, revision)
    return super.create(id, { ...draft, header: withoutEntries(draft.header) })
  }

  override swap(id: string, expected: Stored, draft: Draft): Promise<Swap> {
    if (!isUnmoved(expected)) return super.swap(id, expected, draft)
    return this.#changeUnmoved(id, async () => {
      const { idle } = draft.header.timeouts
      const ttlMs = draft.writer.passive ? undefined : idle + slackOf(idle)
      const revision = await this.source.writes?.replace(id, expected.revision, toOldData(draft), ttlMs)
      if (revision === undefined) return undefined
      if (draft.user !== expected.header.device?.user) await this.logouts.tellWatchers(subjectsOf(id, []))
      return this.#toUnmoved(id, draft, revision)
    })
  }

  override async replaceId(id: string, expected: Stored, marker: Content): Promise<Swap> {
    if (!isUnmoved(expected)) return this.#deleteOriginal(id).then(() => super.replaceId(id, expected, marker))
    return this.#changeUnmoved(id, async () => {
      const [old] = await this.source.get([id])
      if (!old || this.#mover.convert(old).session?.text !== expected.text) return undefined
      await this.#deleteOriginal(id)
      await this.logouts.tellWatchers(subjectsOf(id, []))
      return expected
    })
  }

  override discard(id: string, stored: Stored, kept: Header | undefined): Promise<void> {
    return isUnmoved(stored) ? this.source.delete([id]) : super.discard(id, stored, kept)
  }

  /** A session in the old store has no entry to lose. A logout deletes it, which the compare-and-set notices. */
  override async signOut(id: string, stored: Stored): Promise<boolean> {
    if (isUnmoved(stored)) return true
    // An instance without the kit may have written the original back.
    return this.#oldStoreFirst(this.#deleteOriginal(id), () => super.signOut(id, stored))
  }

  override async endGroup(group: Group, keptId?: string): Promise<number> {
    // The kept session moves now, since a mark would keep it out of Redis.
    if (keptId !== undefined) await this.read(keptId, false).catch(() => {})
    const ending = this.#endUnmoved(group, (id) => id !== keptId)
    return (await this.#oldStoreFirst(ending, () => super.endGroup(group, keptId))) + (await ending)
  }

  override async revoke(device: Device): Promise<boolean> {
    const ending = this.#endUnmoved({ value: device.user }, (_id, header) => header.device?.handle === device.handle)
    return (await this.#oldStoreFirst(ending, () => super.revoke(device))) || (await ending) > 0
  }

  override async *list(user: string): AsyncIterable<SessionInfo> {
    const now = new Date()
    for await (const [, { device }] of this.#findUnmoved({ value: user }))
      yield { handle: device?.handle ?? '', createdAt: now, lastSeenAt: now, ip: undefined, userAgent: undefined }
    yield* super.list(user)
  }

  protected override end(id: string, known: Header | undefined, options: EndOptions): Promise<string | undefined> {
    return this.#oldStoreFirst(this.#deleteOriginal(id), () => super.end(id, known, options))
  }

  protected override async validate(id: string, found: Loaded, slides: boolean) {
    return isUnmoved(found) ? found : super.validate(id, found, slides)
  }

  async #oldStoreFirst<Result>(inOldStore: Promise<unknown>, inRedis: () => Promise<Result>): Promise<Result> {
    await Promise.allSettled([inOldStore])
    const result = await inRedis()
    await inOldStore
    return result
  }

  #deleteOriginal(id: string): Promise<void> {
    return this.source.delete([id], this.settings.waitForReplicas)
  }

  /** Resolves with how many sessions it ended. */
  async #endUnmoved(group: Group, isEnded: (id: string, header: Header) => boolean): Promise<number> {
    const found = new Map<string, Header>()
    for await (const [id, header] of this.#findUnmoved(group)) if (isEnded(id, header)) found.set(id, header)
    for (const pending = [...found]; pending.length; )
      await Promise.all(pending.splice(0, MAX_PARALLEL_LOGOUTS).map(([id, header]) => this.end(id, header, {})))
    return found.size
  }

  /** The old store has no index, so this reads all of it. An opaque one that cannot be listed gives nothing. */
  async *#findUnmoved(group: Group): AsyncIterable<[id: string, header: Header]> {
    const isMember = ({ header, data }: Loaded) =>
      groupsOf(this.settings.indexes, header.device?.user, data).some(
        ({ name, value }) => name === group.name && value === group.value,
      )
    try {
      for await (const page of this.source.scan(SCAN_PAGE_SIZE)) {
        for (const old of page) {
          const { session } = this.#mover.convert(old)
          if (session && isMember(session)) yield [old.id, session.header]
        }
      }
    } catch (error) {
      if ((error as KitError).code !== 'ERK_CANNOT_LIST' || !this.source.isOpaque) throw error
    }
  }

  /** Keeps a move away while `change` writes to the old store. `change` gives nothing if the session is not as expected. */
  async #changeUnmoved(id: string, change: () => Promise<Stored | undefined>): Promise<Swap> {
    const lock = await this.#mover.lock(id)
    if (typeof lock !== 'string') return { current: lock }
    let wasLocked = false
    const stored = await change().finally(async () => {
      wasLocked = await this.#mover.unlock(id, lock)
    })
    if (stored && wasLocked) return { stored }
    const current = await this.read(id, false)
    if (!stored || !current) return { current }
    // A move may have copied the session from before this write.
    throw tooSlowError()
  }

  #toUnmoved(id: string, { header, text, stamps, user }: Draft, revision: string): Stored {
    const unmoved = { ...withoutEntries(header), unsigned: this.acceptsUnsigned, device: deriveDevice(id, user) }
    return { header: unmoved, text, stamps, line: '', revision }
  }
}
