// A record is the Redis string that holds one session. docs/internals/sessions.md describes the format:
//
//     createdAt,idle,absolute,b["handle","user",{"indexed":[...],"left":[...]}]
//     #stamps
//     {"userId":42}
import type { EvalScript } from '../../redis/deletions'
import type { ScopedClient } from '../../redis/scoped-client'
import { defineScript } from '../../redis/script'
import { KitError } from '../../shared/errors'
import { type Data, decode, isData } from '../data'
import { sameTimeouts, type Timeouts, TTL_LUA } from './timeouts'

/** One sign-in. Its sessions are valid only while the user's index lists the handle. */
export interface Device {
  /** Empty for an anonymous session, which has a device only if one of the app's `indexes` lists it. */
  user: string
  /** Unlike the session id, it is no secret. */
  handle: string
}

/** What an old id holds for a few seconds, in place of a session. */
export type Marker =
  /** `regenerate()` has ended the session, and its request has not yet stored the next one. */
  | { status: 'pending'; successor?: undefined }
  | { status: 'anonymous'; successor?: undefined }
  /** A user has signed in. The old data is `'readable'` only if nobody was signed in to it. */
  | { status: 'readable' | 'closed'; successor: Device }

/** The first line of a record. It changes rarely, so a process that has checked it need not do so on each read. */
export interface Header {
  /** On Redis's clock. A write takes 0 for "now". */
  createdAt: number
  timeouts: Timeouts
  /** Whether a cookie without a signature may open the session. True only for one from an app's own Postgres table. */
  unsigned?: boolean | undefined
  device?: Device | undefined
  /** The session's entries in the app's `indexes`. */
  indexed?: [name: string, value: string, field: string][] | undefined
  /** After a sign-out: a digest of the user, and the fields that the user left behind. */
  left?: [user: string, ...fields: string[]] | undefined
  marker?: Marker | undefined
}

export interface Content {
  header: Header
  /** The encoded data. */
  text: string
  /** The latest places at which one object took the place of another, as `path:stamp` with commas between them. */
  stamps: string
}

export interface ParsedLine {
  /** The header as it is stored, with its newline. */
  line: string
  header: Header
}

export interface Stored extends Content, ParsedLine {
  /** Identifies the stored state. A compare-and-set succeeds only if the revision is still the same. */
  revision: string
}

export interface Loaded extends Stored {
  data: Data
}

/** `current` is what a compare-and-set found in place of the revision that it expected. */
export type Swap = { stored: Stored } | { stored?: undefined; current: Loaded | undefined }

interface WriteOptions {
  /** `'keep'` leaves the expiry as it is. Without a TTL, the record slides. */
  ttl?: 'keep' | number | undefined
  /** Whether to write even if Redis is out of memory, as a sign-out must. */
  isForced?: boolean
}

export const KEEP_TTL: WriteOptions = { ttl: 'keep' }

/** Which record `end` may delete, and what it leaves. */
export interface EndOptions {
  /** Spares a session that began after this time. */
  createdBy?: number | undefined
  sparesMarker?: boolean
  /** The header to leave in the session's place. The data stays under it only if the session's header is `keepsDataOf`. */
  leaves?: Header | undefined
  keepsDataOf?: string | undefined
}

/** Revisions that stand for a missing record, and for any. */
export const NO_RECORD = '-'
export const ANY_RECORD = '*'

/** A `!` marks a key that is only reserved, as for a session that is being moved here. Readers find nothing there. */
const LINE = /^(\d+),(\d*),(\d*),(?:(!)|(b?)(\[.+\])?)\n$/s
/** A marker stands in the place of the handle, as in `~readable:Zk3vQ8xW1mPa`. No real handle starts with `~`. */
const MARKER = /^~(?:(pending|anonymous)|(readable|closed):(.+))$/

const setup = `${TTL_LUA}
  -- A key of another type gives '', which the caller treats as a corrupt record.
  local function getRecord(key)
    local reply = redis.pcall('GET', key)
    if type(reply) ~= 'table' then return reply end
    return string.find(reply.err, 'WRONGTYPE') and '' or error(reply)
  end`

/**
 * KEYS: the record. ARGV: the app's idle and absolute timeouts, 1 to slide the session or else 0.
 * Returns the record, or nil if there is none or it has expired. A Redis that refuses writes slides nothing.
 */
const readScript = defineScript<string | null>(
  `local key, appIdle, appAbsolute, slides = KEYS[1], ARGV[1], ARGV[2], ARGV[3] == '1'
  ARGV.appTtl = ARGV.appTtl or int(withSlack(tonumber(appIdle)))
  -- Most sessions have the app's timeouts, so GETEX is usually the only command.
  local record = slides and redis.pcall('GETEX', key, 'PX', ARGV.appTtl)
  if not slides or type(record) == 'table' then record = getRecord(key) end
  if not record or (appAbsolute == '0' and string.find(record, '^%d+,,,')) then return record end
  local ttl = ttlOf(record, appIdle, appAbsolute)
  if ttl and (ttl <= 0 or (slides and ttl ~= tonumber(ARGV.appTtl))) then redis.pcall('PEXPIRE', key, int(ttl)) end
  return (not ttl or ttl > 0) and record`,
  { setup, idempotent: true },
)

/**
 * KEYS: the record.
 * ARGV: the expected revision, the new record, its TTL or 'keep' or '', 1 to force the write, the app's two timeouts.
 * Returns the creation time that it gave the record, or 0. If it did not write, returns the record that it found, or nil.
 */
const writeScript = defineScript<number | string | null>(
  `local key, expected, record, ttl = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
  if ttl == 'keep' then
    -- The usual write meets no conflict, so it takes one command. Nobody can see the record before it is put back.
    local before = redis.pcall('SET', key, record, 'XX', 'KEEPTTL', 'GET')
    if before == expected then return 0 end
    if type(before) == 'string' then redis.call('SET', key, before, 'KEEPTTL') end
    if type(before) ~= 'table' then return before end
    local current = getRecord(key)
    return current == expected and before or current
  end
  if expected ~= '${ANY_RECORD}' then
    local current = getRecord(key)
    if (current or '${NO_RECORD}') ~= expected then return current end
  end
  local isNew = string.sub(record, 1, 2) == '0,'
  if isNew then record = int(now()) .. string.sub(record, 2) end
  ttl = ttlOf(record, ARGV[5], ARGV[6], tonumber(ttl))
  -- PEXPIRE deletes a session that has no time left. After it, a full Redis accepts the write.
  if ttl <= 0 or ARGV[4] == '1' then redis.call('PEXPIRE', key, int(ttl)) end
  if ttl > 0 then redis.call('SET', key, record, 'PX', int(ttl)) end
  return isNew and now() or 0`,
  { setup, distinct: 2 },
)

/**
 * KEYS: the record. ARGV: the expected revision, the TTL to give it.
 * Returns 1 if it set the TTL. Otherwise returns the record that it found, or nil.
 */
const expireScript = defineScript<1 | string | null>(
  `local current = getRecord(KEYS[1])
  if current ~= ARGV[1] then return current end
  return redis.call('PEXPIRE', KEYS[1], ARGV[2])`,
  { setup },
)

/**
 * KEYS: the record. ARGV: the EndOptions in their order, with '' for one that is missing.
 * Returns the header of the record that it ended, or nil.
 */
const endScript = defineScript<string | null>(
  `local key, createdBy, sparesMarker, leaves, keepsDataOf = KEYS[1], unpack(ARGV)
  local record = getRecord(key)
  if not record or (sparesMarker == '1' and string.find(record, '^%d+,%d*,%d*,b?%["~')) then return false end
  if createdBy ~= '' and tonumber(string.match(record, '^%d+') or '0') > tonumber(createdBy) then return false end
  local line = string.match(record, '^[^\\n]*\\n') or ''
  if leaves == '' then
    redis.call('UNLINK', key)
    return line
  end
  local marker = int(now()) .. string.sub(leaves, 2) .. (line == keepsDataOf and string.sub(record, #line + 1) or '{}')
  local ttl = int(ttlOf(marker))
  -- After PEXPIRE, a full Redis accepts the write.
  redis.call('PEXPIRE', key, ttl)
  redis.call('SET', key, marker, 'PX', ttl)
  return line`,
  { setup },
)

/** Reads and writes records. The revision of one is its whole text. */
export class Records {
  constructor(
    private readonly redis: ScopedClient,
    readonly appTimeouts: Timeouts,
  ) {}

  key(id: string): string {
    return this.redis.key('s1', id)
  }

  read(id: string, slides: boolean, likely?: ParsedLine, key = this.key(id)): Promise<Loaded | undefined> {
    const { idle, absolute } = this.appTimeouts
    return this.redis
      .evalScript(readScript, [key], [idle, absolute, slides ? 1 : 0])
      .then((record) => (record && likely && parseAs(record, likely)) || this.#parse(id, record))
  }

  /** Writes only if the revision is the `expected` one. `line` spares formatting a header that has not changed. */
  async write(
    id: string,
    expected: string,
    content: Content,
    options: WriteOptions = {},
    line?: string,
  ): Promise<Swap> {
    const { text, stamps } = content
    let { header } = content
    line ??= this.#format(header)
    const body = stamps ? `#${stamps}\n${text}` : text
    const reply = await this.#write(id, expected, line + body, options)
    if (typeof reply !== 'number') return { current: this.#parse(id, reply) }
    if (reply) [header, line] = [{ ...header, createdAt: reply }, reply + line.slice(1)]
    return { stored: { header, text, stamps, line, revision: line + body } }
  }

  /**
   * Reserves the key of a missing record, and resolves with the revision that a write has to expect. Without one,
   * `current` is the record, or undefined if the key is reserved already. Whatever ends the session ends a reservation.
   */
  async reserve(
    id: string,
    token: string,
    ttlMs: number,
  ): Promise<{ revision?: string; current?: Loaded | undefined }> {
    const tail = `,${ttlMs},${ttlMs},!\n${token}`
    const reply = await this.#write(id, NO_RECORD, `0${tail}`, { isForced: true })
    return typeof reply === 'number' ? { revision: reply + tail } : { current: this.#parse(id, reply) }
  }

  /** Resolves with whether the revision was the `expected` one. A `ttlMs` of 0 deletes the record at once. */
  async expire(id: string, expected: string, ttlMs: number): Promise<boolean> {
    return (await this.redis.evalScript(expireScript, [this.key(id)], [expected, ttlMs])) === 1
  }

  /** Resolves with the header of the record that it ended. */
  async end(evalScript: EvalScript, id: string, options: EndOptions): Promise<Header | undefined> {
    const { createdBy = '', sparesMarker, leaves, keepsDataOf = '-' } = options
    const args = [createdBy, sparesMarker ? 1 : 0, leaves ? this.#format(leaves) : '', keepsDataOf]
    return this.parseHeader((await evalScript(endScript, [this.key(id)], args)) ?? '')
  }

  /** Returns undefined for a reserved key, and for a corrupt line. */
  parseHeader(line: string): Header | undefined {
    const [, createdAt, idle, absolute, isReserved, flag, list] = LINE.exec(line) ?? []
    if (!createdAt || isReserved) return undefined
    const timeouts = idle ? { idle: Number(idle), absolute: Number(absolute) } : this.appTimeouts
    try {
      const [handle = '', user = '', more]: [string?, string?, Header?] = list ? JSON.parse(list) : []
      const marker = parseMarker(handle, user)
      const device = handle && !marker ? { user, handle } : undefined
      const [indexed, left] = [more?.indexed, more?.left]
      return { createdAt: Number(createdAt), timeouts, unsigned: flag === 'b', device, indexed, left, marker }
    } catch {
      return undefined
    }
  }

  #write(id: string, expected: string, record: string, { ttl, isForced }: WriteOptions) {
    const { idle, absolute } = this.appTimeouts
    const args = [expected, record, ttl ?? '', isForced ? 1 : 0, idle, absolute]
    return this.redis.evalScript(writeScript, [this.key(id)], args)
  }

  #format({ createdAt, timeouts, unsigned, device, indexed, left, marker }: Header): string {
    const timeoutFields =
      sameTimeouts(timeouts, this.appTimeouts) && !marker ? ',' : `${timeouts.idle},${timeouts.absolute}`
    const { handle = '', user = '' } = marker ? formatMarker(marker) : (device ?? {})
    const list = indexed || left ? [handle, user, { indexed, left }] : handle && [handle, user]
    return `${createdAt},${timeoutFields},${unsigned ? 'b' : ''}${list && JSON.stringify(list)}\n`
  }

  /** A corrupt record is reported and deleted, so that its visitor can start a new session. */
  #parse(id: string, record: string | null): Loaded | undefined {
    if (record === null) return undefined
    const line = record.slice(0, record.indexOf('\n') + 1)
    const header = this.parseHeader(line)
    const loaded = header && parseAs(record, { line, header })
    if (loaded || line.endsWith(',!\n')) return loaded
    this.redis.report(new KitError('ERK_CORRUPT_SESSION', 'A stored session could not be read, so it was ended'))
    this.expire(id, record, 0).catch(this.redis.report)
    return undefined
  }
}

export function userOf(header: Header | undefined): string | undefined {
  return header?.device?.user || undefined
}

/** Returns undefined if the record has another header, or is corrupt. */
export function parseAs(record: string, { line, header }: ParsedLine): Loaded | undefined {
  if (!record.startsWith(line)) return undefined
  const textStart = record[line.length] === '#' ? record.indexOf('\n', line.length) + 1 : line.length
  const stamps = record.slice(line.length + 1, textStart - 1)
  const text = record.slice(textStart)
  try {
    const data = decode(text)
    return isData(data) ? { header, text, stamps, line, revision: record, data } : undefined
  } catch {
    // The error is dropped because JSON.parse quotes its input, and session data must not reach a log.
    return undefined
  }
}

function parseMarker(handle: string, user: string): Marker | undefined {
  const [, status, access, successor] = MARKER.exec(handle) ?? []
  if (successor) return { status: access as 'readable' | 'closed', successor: { user, handle: successor } }
  return status ? { status: status as 'pending' | 'anonymous' } : undefined
}

function formatMarker({ status, successor }: Marker): Device {
  return { handle: successor ? `~${status}:${successor.handle}` : `~${status}`, user: successor?.user ?? '-' }
}
