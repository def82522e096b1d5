import { randomUUID } from 'node:crypto'
import ms from 'ms'
import type { ScopedClient } from '../../redis/scoped-client'
import { defineScript } from '../../redis/script'
import { withTimeout } from '../../shared/async'
import { KitError } from '../../shared/errors'
import { sleep } from '../../shared/timers'
import { badOption, type Duration, delay, oneOf, optional, parseOptions } from '../../shared/validate'
import { type Data, isData } from '../data'
import type { LegacySession, LegacyStore, MoveCallbacks, SessionSource } from './legacy-store'
import { createSessionSource } from './move-all'

type StoreCallback = (error?: unknown, value?: unknown) => void

/** The methods of an express-session store that the kit calls. */
interface ExpressSessionStore {
  get(id: string, callback: StoreCallback): unknown
  set(id: string, session: unknown, callback: StoreCallback): unknown
  destroy(id: string, callback: StoreCallback): unknown
  all?(callback: StoreCallback): unknown
}

export interface StoreSessionsOptions {
  /** The store that the app gave to express-session. */
  store: ExpressSessionStore
  /**
   * How long a call to the store may take.
   * @default '5s'
   */
  timeout?: Duration | undefined
  /**
   * There is no phase `'prepare'`, because such a store cannot keep a logout final while sessions are written to it.
   * @default 'move'
   */
  phase?: 'move' | undefined
}

const sourceOptions = {
  store(value: unknown, name: string) {
    const store = value as Data | undefined
    if (['get', 'set', 'destroy'].every((method) => typeof store?.[method] === 'function')) {
      return value as ExpressSessionStore
    }
    throw badOption(name, 'an instance of an express-session store, with get, set and destroy', value)
  },
  timeout: optional(delay, 5000),
  phase: optional(oneOf('move')),
}

/**
 * The sessions in any express-session store, for the `migrateFrom` option.
 * @example
 * app.use(session({ redis, secret, migrateFrom: storeSessions({ store: MongoStore.create({ mongoUrl }) }) }))
 */
export function storeSessions(options: StoreSessionsOptions): SessionSource {
  const { store, timeout } = parseOptions('storeSessions()', options, sourceOptions)
  return createSessionSource((redis) => new ExpressStore(store, timeout, redis))
}

/** No browser keeps a cookie for longer (RFC 6265bis, 5.5), so a key that blocks an unmoved session lasts this long. */
const MAX_COOKIE_AGE_MS = ms('400d')
const LOCK_RETRY_MS = 10
/** Takes the lock's place once a session has been copied, until the store has deleted the original. */
const MOVED = 'moved'
const NO_ANSWER = Symbol('no answer')

/** KEYS: a session's lock, or the key that marks a user as logged out. ARGV: none. Returns its value, or nil. */
const readScript = defineScript<string | null>(`return redis.call('GET', KEYS[1])`, { idempotent: true })

/**
 * KEYS: as for `readScript`.
 * ARGV: the expected value, the new value, its TTL. '' stands for a missing key.
 * Returns the value that it found. It writes only if that is the expected one.
 */
const swapScript = defineScript<string>(
  `local key, expected, value, ttl = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
  local current = redis.call('GET', key) or ''
  if current ~= expected then return current end
  if value == '' then
    redis.call('UNLINK', key)
  else
    -- After PEXPIRE, a full Redis accepts the write.
    redis.call('PEXPIRE', key, ttl)
    redis.call('SET', key, value, 'PX', ttl)
  end
  return current`,
)

/** An express-session store has no locks and may be unable to list its sessions. Keys in Redis make up for both. */
class ExpressStore implements LegacyStore {
  readonly phase = 'move'
  readonly unsigned = false
  #canList: boolean

  constructor(
    private readonly store: ExpressSessionStore,
    private readonly timeout: number,
    private readonly redis: ScopedClient,
  ) {
    this.#canList = typeof store.all === 'function'
  }

  async find(id: string): Promise<LegacySession | undefined> {
    const session = await this.#get(id)
    return session && (await this.#read(this.#lockKey(id))) !== MOVED ? session : undefined
  }

  /** Only `req.sessionStore.set` writes a session that has not moved. */
  replaceIfUnchanged(id: string, revision: string, data: Data): Promise<string | undefined> {
    return this.#withLock(id, async () => {
      if ((await this.find(id))?.revision !== revision) return undefined
      await this.#call((done) => this.store.set(id, data, done))
      return (await this.#get(id))?.revision
    })
  }

  /** Without a `revision` it resolves with true, since a store does not tell whether there was a session to delete. */
  delete(id: string, { revision }: { revision?: string }): Promise<boolean> {
    return this.#withLock(id, async () => {
      if (revision !== undefined && (await this.find(id))?.revision !== revision) return false
      await this.#destroy(id)
      return true
    })
  }

  async move(ids: string[], callbacks: MoveCallbacks): Promise<void> {
    await Promise.all(ids.map((id) => this.#withLock(id, (lock) => this.#moveOne(id, lock, callbacks))))
  }

  async *scan(pageSize: number): AsyncIterable<LegacySession[]> {
    const all = this.#canList ? await this.#call((done) => this.store.all?.(done)) : undefined
    // `all` gives an object by id, or an array whose sessions may or may not name their ids.
    const entries = Array.isArray(all) ? all.map((data) => [data?.id, data]) : Object.entries(all ?? {})
    this.#canList &&= entries.every(([id]) => typeof id === 'string')
    if (!this.#canList) {
      const message =
        "The old store cannot list its sessions with their ids, so each moves on its visitor's next request"
      throw new KitError('ERK_CANNOT_LIST', message)
    }
    while (entries.length) yield entries.splice(0, pageSize).map(([id, data]) => toLegacySession(id, data))
  }

  readonly loggedOutUsers = {
    add: async (user: string, replicas: number | undefined): Promise<void> => {
      const key = this.#loggedOutKey(user)
      await this.#swap(key, '', '1', MAX_COOKIE_AGE_MS)
      if (replicas) await this.redis.waitForReplicas(key, replicas)
    },
    has: async (user: string): Promise<boolean> => (await this.#read(this.#loggedOutKey(user))) !== null,
  }

  async #moveOne(id: string, lock: string, { copy, onLockLost }: MoveCallbacks): Promise<void> {
    const key = this.#lockKey(id)
    if (lock !== MOVED) {
      const session = await this.#get(id)
      if (!session || !(await copy([session])).length) return
      if ((await this.#swap(key, lock, MOVED, MAX_COOKIE_AGE_MS)) !== lock) await onLockLost([id])
    }
    await this.#destroy(id)
    await this.#swap(key, MOVED, '')
  }

  /** Runs `task` with the lock's value. A session that is marked MOVED needs no lock, since it is never copied again. */
  async #withLock<Result>(id: string, task: (lock: string) => Promise<Result>): Promise<Result> {
    const key = this.#lockKey(id)
    const lock = randomUUID()
    for (;;) {
      // The lock must outlast a call to the store and a copy, whose Redis calls may each take the whole timeout.
      const holder = await this.#swap(key, '', lock, this.timeout + 5 * this.redis.timeout)
      if (holder === MOVED) return task(MOVED)
      if (!holder) return task(lock).finally(() => this.#swap(key, lock, ''))
      await sleep(LOCK_RETRY_MS)
    }
  }

  #lockKey(id: string): string {
    return this.redis.key('sm1', id)
  }

  #loggedOutKey(user: string): string {
    return this.redis.key('sx1', user)
  }

  #read(key: string): Promise<string | null> {
    return this.redis.evalScript(readScript, [key])
  }

  #swap(key: string, expected: string, value: string, ttlMs = 0): Promise<string> {
    return this.redis.evalScript(swapScript, [key], [expected, value, ttlMs])
  }

  async #get(id: string): Promise<LegacySession | undefined> {
    try {
      const data = await this.#call((done) => this.store.get(id, done))
      return data == null ? undefined : toLegacySession(id, data)
    } catch (error) {
      if (((error as KitError).cause as Error | undefined)?.name !== 'SyntaxError') throw error
      // The store holds a session that it cannot parse. That is a corrupt session, and no failure of the store.
      return { id, parseData: () => null, ttlMs: null, revision: '' }
    }
  }

  async #destroy(id: string): Promise<void> {
    await this.#call((done) => this.store.destroy(id, done))
  }

  /** A store fails by passing an error to `done`, by throwing or by rejecting. */
  async #call(operation: (done: StoreCallback) => unknown): Promise<unknown> {
    const reply = new Promise((resolve, reject) => {
      const returned = operation((error, value) => (error ? reject(error) : resolve(value)))
      Promise.resolve(returned).catch(reject)
    })
    try {
      const value = await withTimeout(reply, this.timeout, () => NO_ANSWER)
      if (value === NO_ANSWER) throw new Error(`No answer in ${this.timeout} ms`)
      return value
    } catch (cause) {
      // As in express-session, ENOENT means that there is no such session.
      if ((cause as NodeJS.ErrnoException | undefined)?.code === 'ENOENT') return undefined
      throw new KitError('ERK_SESSION_STORE', 'The old session store failed', { cause })
    }
  }
}

/** The store decides whether a session has expired. Some stores extend a session and leave its `cookie.expires` behind. */
function toLegacySession(id: string, data: unknown): LegacySession {
  const expires = isData(data) && isData(data.cookie) ? data.cookie.expires : undefined
  const remainingMs = new Date(expires as string).getTime() - Date.now()
  return { id, parseData: () => data, ttlMs: remainingMs > 0 ? remainingMs : null, revision: JSON.stringify(data) }
}
