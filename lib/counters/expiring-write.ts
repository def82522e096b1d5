import { defineScript, type Script } from '../redis/script'

/**
 * A script that runs one write command, and starts the key's lifetime unless it has begun.
 * KEYS: the key. ARGV: the lifetime or 0 for none, then the command's arguments. Returns the command's reply.
 */
export function expiringWrite<Reply>(command: string): Script<Reply> {
  return defineScript(`
    local reply = redis.call('${command}', KEYS[1], unpack(ARGV, 2))
    if ARGV[1] ~= '0' and redis.call('PTTL', KEYS[1]) == -1 then redis.call('PEXPIRE', KEYS[1], ARGV[1]) end
    return reply`)
}
