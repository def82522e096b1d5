import { withTimeout } from '../../shared/async'
import { KitError } from '../../shared/errors'
import { badOption, type Duration, delay, oneOf, optional, parseOptions } from '../../shared/validate'
import { type Data, isData } from '../data'
import { createSessionSource } from './move-all'
import type { OldSession, SessionSource, Source } from './source'

type StoreCallback = (error?: unknown, value?: unknown) => void

/** An express-session store. */
interface ExpressSessionStore {
  get(id: string, callback: StoreCallback): unknown
  set?(id: string, session: unknown, callback: StoreCallback): unknown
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
    if (['get', 'destroy'].every((method) => typeof store?.[method] === 'function')) {
      return value as ExpressSessionStore
    }
    throw badOption(name, 'an instance of an express-session store, with get and destroy', value)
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
  return createSessionSource(new ExpressStore(store, timeout))
}

const NO_ANSWER = Symbol('no answer')
/** The `all` of these stores reads every session, and gives no ids. */
const LISTS_NO_IDS = /^(Mongo|MongoDB|ConnectSessionKnex|Knex|SQLite)Store$/

/** The kit never writes to such a store. Each has its own idea of a session's lifetime, and none a compare-and-set. */
class ExpressStore implements Source {
  readonly isOpaque = true
  #canList: boolean

  constructor(
    private readonly store: ExpressSessionStore,
    readonly timeout: number,
  ) {
    // `collectionP` is connect-mongo's, whatever a subclass or a bundler has made of its name.
    this.#canList =
      typeof store.all === 'function' && !LISTS_NO_IDS.test(store.constructor?.name) && !('collectionP' in store)
  }

  async get(ids: string[]): Promise<OldSession[]> {
    return (await Promise.all(ids.map((id) => this.#get(id)))).filter((old) => old !== undefined)
  }

  async delete(ids: string[]): Promise<void> {
    await Promise.all(ids.map((id) => this.#call((done) => this.store.destroy(id, done))))
  }

  async *scan(pageSize: number): AsyncIterable<OldSession[]> {
    const all = this.#canList ? await this.#call((done) => this.store.all?.(done)) : {}
    // An empty store gives an empty list. prisma-session-store gives nothing when it cannot reach its database.
    if (all === undefined) throw new KitError('ERK_SESSION_STORE', 'The old session store gave no answer to all()')
    // `all` gives an object by id, or an array whose sessions may or may not name their ids.
    const entries = Array.isArray(all) ? all.map((data) => [data?.id, data]) : Object.entries(all ?? {})
    this.#canList &&= entries.every(([id]) => typeof id === 'string')
    if (!this.#canList) {
      const message =
        "The old store cannot list its sessions with their ids, so each moves on its visitor's next request"
      throw new KitError('ERK_CANNOT_LIST', message)
    }
    while (entries.length) yield entries.splice(0, pageSize).map(([id, data]) => toOldSession(id, data))
  }

  async #get(id: string): Promise<OldSession | undefined> {
    try {
      const data = await this.#call((done) => this.store.get(id, done))
      return data == null ? undefined : toOldSession(id, data)
    } catch (error) {
      if (((error as KitError).cause as Error | undefined)?.name !== 'SyntaxError') throw error
      // The store holds a session that it cannot parse. That is a corrupt session, and no failure of the store.
      return { id, parseData: () => null, ttlMs: null, revision: '' }
    }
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
function toOldSession(id: string, data: unknown): OldSession {
  const expires = isData(data) && isData(data.cookie) ? data.cookie.expires : undefined
  const remainingMs = new Date(expires as string).getTime() - Date.now()
  return { id, parseData: () => data, ttlMs: remainingMs > 0 ? remainingMs : null, revision: '' }
}
