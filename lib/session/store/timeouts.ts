import ms from 'ms'

/** When a session expires, in milliseconds. */
export interface Timeouts {
  /** Counts from the last use. To "slide" a session is to start this timeout again. */
  idle: number
  /** Counts from the creation or the sign-in. 0 means that there is none. */
  absolute: number
}

export interface TimeoutSettings {
  idleTimeout: number | undefined
  absoluteTimeout: number | undefined
}

/** The manual allows 30 seconds. One is left for the time that a slide takes to reach Redis. */
export const MAX_SLACK_MS = 29_000
/** No browser keeps a cookie for longer (RFC 6265bis, 5.5). */
export const MAX_COOKIE_AGE_MS = ms('400d')

/** A slide adds this much to the idle timeout, so the next one is not due for as long. */
export function slackOf(idle: number): number {
  return Math.min(Math.floor(idle / 60), MAX_SLACK_MS)
}

/** Defines the Lua function `ttlOf`: the milliseconds that a record has left if it slides now, or nil if it is corrupt. */
export const TTL_LUA = `
  local function withSlack(idle) return idle + math.min(math.floor(idle / 60), ${MAX_SLACK_MS}) end
  local function ttlOf(record, appIdle, appAbsolute, ttl)
    local createdAt, idle, absolute = string.match(record, '^(%d+),(%d*),(%d*),')
    if not createdAt then return end
    ttl, absolute = ttl or withSlack(tonumber(idle) or tonumber(appIdle)), tonumber(absolute) or tonumber(appAbsolute)
    return absolute == 0 and ttl or math.min(ttl, tonumber(createdAt) + absolute - now())
  end`

/**
 * Works out a session's timeouts. `appMaxAge` comes from the app's `cookie` option. `sessionMaxAge` was set on this one
 * session, as for "remember me", and wins over the app's settings.
 */
export function resolveTimeouts(
  { idleTimeout, absoluteTimeout }: TimeoutSettings,
  appMaxAge: number | null,
  sessionMaxAge?: unknown,
): Timeouts {
  if (typeof sessionMaxAge === 'number') {
    const idle = toValidTtl(sessionMaxAge)
    return { idle, absolute: absoluteTimeout ? Math.max(absoluteTimeout, idle) : 0 }
  }
  if (appMaxAge == null)
    return { idle: idleTimeout ?? DEFAULT_IDLE_MS, absolute: absoluteTimeout ?? DEFAULT_ABSOLUTE_MS }
  return { idle: idleTimeout ?? toValidTtl(appMaxAge), absolute: absoluteTimeout ?? 0 }
}

const DEFAULT_IDLE_MS = ms('1d')
const DEFAULT_ABSOLUTE_MS = ms('30d')
const MAX_TTL_MS = ms('100y')

/** A cookie's `maxAge` can be any number, but a TTL in Redis must be an integer of a sane size. */
function toValidTtl(maxAge: number): number {
  return Math.min(Math.max(0, Math.ceil(maxAge)), MAX_TTL_MS)
}

export function sameTimeouts(one: Timeouts, other: Timeouts): boolean {
  return one.idle === other.idle && one.absolute === other.absolute
}
