// The checks that the server runs what the kit sends.

import { type CommonSettings, ScopedClient } from '../../redis/scoped-client'
import { defineScript } from '../../redis/script'
import { writeMarker } from '../../redis/sharding'
import type { KitError } from '../../shared/errors'
import { performance, sleep } from '../../shared/timers'
import { describeError, type Finding, fail, isDenied, pass, unknown, warn } from './check'
import type { Info } from './server-checks'

const TRACKING_WAIT_MS = 6000
const ACL_FIX =
  'Grant the commands and keys under "ACL" in docs/operations.md. If the app has its own prefix, pass --prefix'

/** Each command that the kit's scripts use, with arguments that are valid. `@` stands for the key. */
export const COMMANDS = `TIME, GET @, GETEX @, GETRANGE @ 0 0, SETRANGE @ 0 a, MGET @, EXISTS @, PTTL @,
  PEXPIRE @ 5000, RENAMENX @ @,
  HGET @ a, HGETALL @, HSET @ a 1, HDEL @ a, HLEN @, HSCAN @ 0, HRANDFIELD @, HINCRBYFLOAT @ a 1,
  RPUSH @ a, LINDEX @ 0, LLEN @, LRANGE @ 0 0, LREM @ 0 a, LTRIM @ 0 0,
  ZADD @ 1 a, ZREM @ a, ZSCORE @ a, ZCOUNT @ 0 0, ZRANGEBYSCORE @ 0 0, ZREMRANGEBYSCORE @ 0 0,
  ZINCRBY @ 1 a, ZREVRANGE @ 0 0, ZREVRANK @ a, PFADD @ a, PFCOUNT @, DEL @, UNLINK @`.split(/,\s+/)

/**
 * Tries commands on a key that holds a string and expires. A write of another type gets WRONGTYPE, and so creates nothing.
 * KEYS: a scratch key. ARGV: the commands. Returns each one's error, or ''.
 */
const tryCommands = defineScript<string[]>(
  `local key, commands, errors = KEYS[1], ARGV, {}
  redis.call('SET', key, 'text', 'PX', 5000)
  for index, command in ipairs(commands) do
    local words = {}
    for word in string.gmatch(command, '%S+') do words[#words + 1] = word == '@' and key or word end
    local reply = redis.pcall(unpack(words))
    errors[index] = type(reply) == 'table' and reply.err or ''
  end
  return errors`,
)

/** Resolves with the findings for the ACL and for scripts, which one run of a script gives. */
export async function checkCommands(redis: ScopedClient): Promise<{ acl: Finding; scripts: Finding }> {
  let errors: string[]
  try {
    errors = await redis.evalScript(tryCommands, [redis.key('commands', 'all')], COMMANDS)
  } catch (error) {
    const message = describeError(error)
    if (isDenied(message)) return { acl: fail(message, ACL_FIX), scripts: fail('the ACL stops them', ACL_FIX) }
    const fix = 'The kit needs a primary that has free memory and runs Lua scripts (EVAL and EVALSHA)'
    return { acl: unknown('it is tried with a script'), scripts: fail(message, fix) }
  }
  const namesWhere = (matches: (error: string) => boolean) =>
    COMMANDS.filter((_, index) => matches(errors[index] ?? '')).map((command) => command.replace(/ .*/, ''))
  const denied = namesWhere(isDenied)
  const lacking = namesWhere((error) => /unknown .*command/i.test(error))
  const grants = denied.map((name) => `+${name.toLowerCase()}`).join(' ')
  return {
    acl: denied.length
      ? fail(`the user may not run ${denied.join(', ')}`, `Grant ${grants}`)
      : pass('the user may run every command that the kit needs'),
    scripts: lacking.length
      ? fail(
          `the server is too old, or lacks ${lacking.join(', ')}`,
          'Use Redis 6.2 or later, with these commands enabled',
        )
      : pass('they run, and find every command that they use'),
  }
}

export async function checkTracking(settings: CommonSettings): Promise<Finding> {
  let refusal: KitError | undefined
  let isHeard = false
  const redis = new ScopedClient({ ...settings, onError: (error) => (refusal = error) })
  const key = redis.key('tracked', 'one')
  const changed = (name: string) => (isHeard ||= name === key)
  const tracking = redis.track(['tracked'], { changed, reset() {}, closed() {} })
  const endsAt = performance.now() + TRACKING_WAIT_MS
  while (!isHeard && !refusal && performance.now() < endsAt) {
    if (tracking.trusted) await redis.evalScript(writeMarker, [key])
    await sleep(25)
  }
  if (isHeard) return pass('a change is heard, so the local tier works')
  const fix = "Leave the cache's option local off. Nothing else needs CLIENT TRACKING"
  return refusal ? toOptionalFinding(refusal, fix) : warn('no change was heard, so the local tier is bypassed', fix)
}

export async function checkWait(redis: ScopedClient, servers: Info[]): Promise<Finding> {
  const hasReplicas = servers.every((info) => Number(info.connected_slaves) > 0)
  const key = redis.key('wait', 'one')
  await redis.evalScript(writeMarker, [key])
  try {
    await redis.waitForReplicas(key, hasReplicas ? 1 : 0)
    return pass(hasReplicas ? 'a replica confirms a write, so waitForReplicas works' : 'the server has it')
  } catch (error) {
    return toOptionalFinding(
      error as KitError,
      "Leave the session's option waitForReplicas off. Nothing else needs WAIT",
    )
  }
}

/** The finding for a feature that the promises do not depend on. */
function toOptionalFinding(error: KitError, fix: string): Finding {
  const reason = describeError(error)
    .replace(/^.*?, (since|but) /, '')
    .replace(/\. (Allow|Leave) .*/, '')
  return isDenied(reason) ? unknown(reason) : warn(reason, fix)
}
