import type { ScopedClient } from '../../redis/scoped-client'
import { defineScript } from '../../redis/script'
import { performance } from '../../shared/timers'
import { MAX_COOKIE_AGE_MS } from './timeouts'

const WRITE_INTERVAL_MS = 60_000

/** What the instances of an app have noted of the sessions under one prefix. */
interface Facts {
  hasSessions: boolean
  /** Whether a session has ever had a user that the kit could find. */
  hasUsers: boolean
  /** Whether the instance that noted last had `migrateFrom`, so that some sessions may still be in the old store. */
  isMigrating: boolean
}

/** KEYS: the notes. ARGV: 1 if a session has had a user, 1 if the app migrates. Returns nothing. */
const writeScript = defineScript(
  `redis.call('HSET', KEYS[1], 'migrating', ARGV[2])
  if ARGV[1] == '1' then redis.call('HSET', KEYS[1], 'users', '1') end
  redis.call('PEXPIRE', KEYS[1], '${MAX_COOKIE_AGE_MS}')`,
  { idempotent: true },
)

/** KEYS: the notes. Returns their two fields. */
const readScript = defineScript<[migrating: string | null, users: string | null]>(
  `return { redis.call('HGET', KEYS[1], 'migrating'), redis.call('HGET', KEYS[1], 'users') }`,
  { idempotent: true },
)

/** Lets a process that serves no requests, or has not served many, know what the others have seen. */
export class Notes {
  readonly key: string
  readonly #seen: Facts
  #nextWriteAt = 0

  constructor(
    private readonly redis: ScopedClient,
    isMigrating: boolean,
  ) {
    this.key = redis.key('sn1', 'notes')
    this.#seen = { hasSessions: false, hasUsers: false, isMigrating }
  }

  /** Notes a session in this process only. */
  see(hasUser: boolean): void {
    if (hasUser && !this.#seen.hasUsers) this.#nextWriteAt = 0
    this.#seen.hasSessions = true
    this.#seen.hasUsers ||= hasUser
  }

  /** Notes a session in Redis too, once a minute and at the first user. A later call makes up for a failure. */
  share(hasUser: boolean): Promise<unknown> | undefined {
    this.see(hasUser)
    if (performance.now() < this.#nextWriteAt) return undefined
    this.#nextWriteAt = performance.now() + WRITE_INTERVAL_MS
    const { hasUsers, isMigrating } = this.#seen
    return this.redis.evalScript(writeScript, [this.key], [Number(hasUsers), Number(isMigrating)]).catch(() => {
      this.#nextWriteAt = 0
    })
  }

  /** Until a session has reached Redis, as in the migration phase `'prepare'`, another process finds all facts false. */
  async read(): Promise<Facts> {
    const [migrating, users] = await this.redis.evalScript(readScript, [this.key])
    const { hasSessions, hasUsers, isMigrating } = this.#seen
    return {
      hasSessions: hasSessions || Boolean(migrating),
      hasUsers: hasUsers || users === '1',
      isMigrating: isMigrating || migrating === '1',
    }
  }
}
