// Each limiter records its limits in Redis, so that a tool which knows only its name can rebuild it. One hash holds them
// all. A limiter's field is `<when it first ran> <when the field expires> <its Definition as JSON>`.
import type { ScopedClient } from '../redis/scoped-client'
import { defineScript } from '../redis/script'
import { performance } from '../shared/timers'
import { PER_REQUEST, parseRecordedLimit } from './options'
import { type Plan, Policy } from './policy'
import { DAY_MS } from './window'

const MAX_LIMITERS = 10_000
/** A definition outlasts its limiter's counts and blocks by this long. */
const GRACE_MS = 7 * DAY_MS
const MAX_TTL_MS = 2 ** 46
const MAX_POLICIES = 100

export interface Definition {
  /** The name in its keys. That of a dry run ends in ` (dry run)`. */
  name: string
  hashTag: 'first' | 'last'
  policies: Policy[]
}

export const definitionsKey = (redis: ScopedClient) => redis.key('rd1', 'limiters')

/**
 * Writes a definition, and removes expired ones from a random few. If there are too many, one of those has to go.
 * KEYS: the hash. ARGV: the limiter's name, its definition, the lifetime. Returns the time since the limiter first ran.
 */
const writeScript = defineScript<number>(
  `
  local key, name, json, ttl = KEYS[1], ARGV[1], ARGV[2], ARGV[3] + 0
  local function readTimes(value)
    local firstRunAt, expiresAt = string.match(value or '', '^(%d+) (%d+) ')
    return tonumber(firstRunAt or now()), tonumber(expiresAt or 0)
  end
  local old = redis.pcall('HGET', key, name)
  if type(old) == 'table' then old = redis.call('UNLINK', key) and false end
  local firstRunAt, expiresAt = readTimes(old)
  redis.call('HSET', key, name, int(firstRunAt) .. ' ' .. int(math.max(expiresAt, now() + ttl)) .. ' ' .. json)
  if redis.call('PTTL', key) < ttl then redis.call('PEXPIRE', key, ARGV[3]) end

  local sample, excess = redis.call('HRANDFIELD', key, '4', 'WITHVALUES'), redis.call('HLEN', key) - ${MAX_LIMITERS}
  for index = 1, #sample, 2 do
    local _, otherExpiresAt = readTimes(sample[index + 1])
    if sample[index] ~= name and (excess > 0 or otherExpiresAt <= now()) then
      excess = excess - redis.call('HDEL', key, sample[index])
    end
  end
  return now() - firstRunAt`,
  { idempotent: true },
)

/** KEYS: the hash. ARGV: a name. Returns Redis's time and that limiter's field. */
const readScript = defineScript<[number, string | null]>(`return { now(), redis.call('HGET', KEYS[1], ARGV[1]) }`, {
  idempotent: true,
})

/** KEYS: the hash. ARGV: a cursor. Returns Redis's time, and one step of HSCAN. */
const listScript = defineScript<[number, [string, string[]]]>(
  `return { now(), redis.call('HSCAN', KEYS[1], ARGV[1], 'COUNT', '200') }`,
  { idempotent: true },
)

/** Keeps one name's definition in Redis. Its writes are not awaited, and a check beside them reports any outage. */
export class DefinitionRecord {
  /** When any process first ran the limiter, by `performance.now()`. It is Infinity until Redis has said. */
  firstRunAt = Infinity
  writtenAt = -Infinity
  /** The limits of all this name's limiters that have run in this process, as JSON. */
  readonly #limits = new Map<string, string>()

  add(policies: Policy[]): void {
    for (const policy of policies) {
      const id = identify(policy)
      if (!this.#limits.has(id)) {
        if (this.#limits.size === MAX_POLICIES) continue
        this.writtenAt = -Infinity
      }
      this.#limits.set(id, JSON.stringify({ ...policy.settings, isListed: policy.isListed }, toRecorded))
    }
  }

  has(policy: Policy): boolean {
    return this.#limits.has(identify(policy))
  }

  write(redis: ScopedClient, { name, hashTag, policies }: Definition, plans: Plan[]): void {
    this.add(policies)
    const json = `{"hashTag":"${hashTag}","limits":[${[...this.#limits.values()].join()}]}`
    const ttlMs = Math.min(MAX_TTL_MS, Math.max(...plans.map(({ lifetimeMs }) => lifetimeMs)) + GRACE_MS)
    this.writtenAt = performance.now()
    redis.evalScript(writeScript, [definitionsKey(redis)], [name, json, ttlMs]).then(
      (ageMs) => {
        this.firstRunAt = performance.now() - ageMs
      },
      () => {},
    )
  }

  forget(): void {
    this.#limits.clear()
    this.firstRunAt = Infinity
    this.writtenAt = -Infinity
  }
}

export async function readDefinition(redis: ScopedClient, name: string): Promise<Definition | undefined> {
  const [now, field] = await redis.evalScript(readScript, [definitionsKey(redis)], [name])
  return parseDefinition(name, field, now)
}

/** The limiters that have run lately under the client's prefix, sorted by name. */
export async function listDefinitions(redis: ScopedClient): Promise<Definition[]> {
  const byName = new Map<string, Definition>()
  let cursor = '0'
  do {
    const [now, [next, fields]] = await redis.evalScript(listScript, [definitionsKey(redis)], [cursor])
    for (let index = 0; index < fields.length; index += 2) {
      const definition = parseDefinition(fields[index] as string, fields[index + 1], now)
      if (definition) byName.set(definition.name, definition)
    }
    cursor = next
  } while (cursor !== '0')
  return [...byName.values()].sort((a, b) => (a.name < b.name ? -1 : 1))
}

/** Two policies with the same result read and write the same counts. */
export function identify(policy: Policy): string {
  return `${policy.id} ${policy.algorithm} ${policy.window ? policy.plan().window.id : 'any'}`
}

function toRecorded(_name: string, value: unknown): unknown {
  return typeof value === 'function' ? PER_REQUEST : value === Infinity ? 'Infinity' : value
}

/** A field that has expired or cannot be read counts as missing. The limiter's next write replaces it. */
function parseDefinition(name: string, field: string | null | undefined, now: number): Definition | undefined {
  const [, expiresAt, json = ''] = /^\d+ (\d+) (.*)$/s.exec(field ?? '') ?? []
  if (!(Number(expiresAt) > now)) return undefined
  try {
    const { hashTag, limits } = JSON.parse(json) as { hashTag: unknown; limits: unknown[] }
    const policies = limits.map(parseRecordedLimit).map((limit) => new Policy(limit, limit.isListed))
    return { name, hashTag: hashTag === 'last' ? 'last' : 'first', policies }
  } catch {
    return undefined
  }
}
