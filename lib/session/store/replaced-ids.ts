import type { ScopedClient } from '../../redis/scoped-client'
import { defineScript } from '../../redis/script'
import { performance, sleep } from '../../shared/timers'
import { RECORDS_LUA, type Records } from './records'
import { REPLACED_ID_MS, toIndexEntry } from './replacement'
import type { CasDeleteResult, IndexEntry, LoadedSession, Replacement, StoredSession } from './stored-session'
import type { Timeouts } from './timeouts'

/** How long a request waits to learn whether another request is signing in with the same id. */
const MAX_WAIT_MS = 1000
const RETRY_MS = 20

// A "header" in these scripts is a record's first line without its `createdAt`, which the script puts in front.
const setup = `${RECORDS_LUA}
  -- For the record of a replaced id, returns the word after the ~ and the JSON.
  local function parseReplaced(record)
    return string.match(record or '', '^%d+,%d*,%d*,b?%["~(%a+)[^\\n]*\\n(.*)')
  end`

/**
 * KEYS: the session.
 * ARGV: the header of a pending record or '' to leave none, that record's TTL.
 * Ends a session. Returns its record, or nil if there was no session.
 */
const endScript = defineScript<string | null>(
  `local key, pendingHeader, ttl = KEYS[1], ARGV[1], ARGV[2]
  local record = getRecord(key)
  if not record or parseReplaced(record) then return false end
  local anonymousJson = pendingHeader ~= '' and string.match(record, '^%d+,%d*,%d*,b?\\n(.*)')
  if anonymousJson then
    -- After PEXPIRE, a full Redis accepts the write.
    redis.call('PEXPIRE', key, ttl)
    redis.call('SET', key, int(now()) .. pendingHeader .. anonymousJson, 'PX', ttl)
  else
    redis.call('UNLINK', key)
  end
  return record`,
  { setup },
)

/**
 * KEYS: the old id's record.
 * ARGV: the header to write without data, the header to write with a pending record's data or '' to drop it, the TTL.
 * If a sign-in has replaced the id already, returns its record and leaves it. Otherwise writes, and returns nil.
 */
const markScript = defineScript<string | null>(
  `local key, closedHeader, readableHeader, ttl = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
  local record = getRecord(key)
  local status, json = parseReplaced(record)
  if status == 'readable' or status == 'closed' then return record end
  local tail = status == 'pending' and readableHeader ~= '' and readableHeader .. json or closedHeader .. '{}'
  redis.call('SET', key, int(now()) .. tail, 'PX', ttl)`,
  { setup },
)

/**
 * KEYS: the old id's record.
 * ARGV: none.
 * Deletes the record if it is pending. Returns nothing.
 */
const deletePendingScript = defineScript(
  `local key = KEYS[1]
  if parseReplaced(getRecord(key)) == 'pending' then redis.call('UNLINK', key) end`,
  { setup, idempotent: true },
)

/** Keeps the records of old ids, which tell the requests that still carry such an id what became of their session. */
export class ReplacedIds {
  readonly #timeouts: Timeouts

  constructor(
    private readonly redis: ScopedClient,
    private readonly records: Records,
  ) {
    const lifetime = Math.min(REPLACED_ID_MS, records.appTimeouts.idle)
    this.#timeouts = { idle: lifetime, absolute: lifetime }
  }

  /** Ends a session for the sign-in that `successor` names. Only the data of an anonymous session stays readable. */
  replaceIfUnchanged(id: string, expected: StoredSession, successor: IndexEntry): Promise<CasDeleteResult> {
    const isReadable = !expected.indexEntry
    const indexEntry = toIndexEntry({ status: 'signed-in', successor, isReadable })
    const json = expected.indexEntry ? JSON.stringify({ previous: expected.indexEntry.handle }) : expected.json
    const content = { json, indexEntry, timeouts: this.#timeouts, unsigned: expected.unsigned }
    return this.records.replaceIfUnchanged(id, expected, content, 'sign-in')
  }

  /**
   * Ends a session for `regenerate()`, and resolves with the index entry that it had. With `keepsData`, an anonymous
   * session leaves a pending record. Nobody can read its data unless `markSignedIn` follows.
   */
  async endForRegenerate(id: string, keepsData: boolean): Promise<IndexEntry | undefined> {
    const args = [keepsData ? this.#formatHeader({ status: 'pending' }) : '', this.#timeouts.idle]
    const record = await this.redis.evalScript(endScript, [this.records.key(id)], args)
    return record ? this.records.parse(record)?.indexEntry : undefined
  }

  /** Resolves with the index entry of an earlier sign-in that has replaced the id, if there is one. */
  markSignedIn(id: string, successor: IndexEntry): Promise<IndexEntry | undefined> {
    const formatHeader = (isReadable: boolean) => this.#formatHeader({ status: 'signed-in', successor, isReadable })
    return this.#mark(id, formatHeader(false), formatHeader(true))
  }

  /** Like `markSignedIn`, for a new session without a user. */
  markAnonymous(id: string): Promise<IndexEntry | undefined> {
    return this.#mark(id, this.#formatHeader({ status: 'anonymous' }), '')
  }

  /** Follows an `endForRegenerate` after which no session was stored. */
  async deletePending(id: string): Promise<void> {
    await this.redis.evalScript(deletePendingScript, [this.records.key(id)])
  }

  /** Resolves with the record once it is no longer pending, or as it is when the wait is over. */
  waitWhilePending(id: string, record: LoadedSession | undefined): Promise<LoadedSession | undefined> {
    return this.#waitWhile(id, record, ({ replacement }) => replacement?.status === 'pending')
  }

  /**
   * Waits for another request to switch the session from the sign-in `previous` to a new user, and resolves with the new
   * index entry. Resolves with undefined if the session ended in any other way, even if a sign-in followed.
   */
  async waitForSwitch(id: string, previous: IndexEntry): Promise<IndexEntry | undefined> {
    const record = await this.#waitWhile(id, await this.records.read(id, false), ({ replacement }) => !replacement)
    if (record?.replacement?.status !== 'signed-in' || record.replacement.isReadable) return undefined
    return record.data.previous === previous.handle ? record.replacement.successor : undefined
  }

  /** Resolves with undefined if a logout has deleted the record. One that has only expired since is as it was `found`. */
  async reread(id: string, found: StoredSession): Promise<StoredSession | undefined> {
    const record = await this.waitWhilePending(id, await this.records.read(id, false))
    const expiresAt = Number.parseInt(found.revision, 10) + found.timeouts.absolute
    return record ?? (Date.now() >= expiresAt ? found : undefined)
  }

  async #waitWhile(
    id: string,
    record: LoadedSession | undefined,
    condition: (record: LoadedSession) => boolean,
  ): Promise<LoadedSession | undefined> {
    const deadline = performance.now() + MAX_WAIT_MS
    while (record && condition(record) && performance.now() < deadline) {
      await sleep(RETRY_MS)
      record = await this.records.read(id, false)
    }
    return record
  }

  async #mark(id: string, closedHeader: string, readableHeader: string): Promise<IndexEntry | undefined> {
    const args = [closedHeader, readableHeader, this.#timeouts.idle]
    const record = await this.redis.evalScript(markScript, [this.records.key(id)], args)
    const earlier = record ? this.records.parse(record)?.replacement : undefined
    return earlier?.status === 'signed-in' ? earlier.successor : undefined
  }

  #formatHeader(replacement: Replacement): string {
    const indexEntry = toIndexEntry(replacement)
    return this.records.formatTail({ json: '', indexEntry, timeouts: this.#timeouts, unsigned: false })
  }
}
