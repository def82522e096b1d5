import { type CommonOptions, commonOptions, ScopedClient } from '../redis/scoped-client'
import { defineScript } from '../redis/script'
import { type Duration, integer, optional, parseOptions, period, storedName } from '../shared/validate'
import { defineWriteWithTtl, type Label, parseAmount, parseLabel } from './shared'

export interface LeaderboardOptions extends CommonOptions {
  /** Boards with the same name share their scores, across all processes. */
  name: string
  /**
   * How long the board lasts after its first score. The next score then starts an empty one.
   * @default for ever
   */
  ttl?: Duration | undefined
}

export interface Leaderboard {
  /** Adds `by` (default 1) to a member's score, and resolves with the new score. */
  add(member: Label, by?: number): Promise<number>
  /** The `n` (default 10, at most 10,000) highest scores, highest first. */
  top(n?: number): Promise<{ member: string; score: number }[]>
  /** A member's position in `top`, counted from 1, or null if it has no score. */
  rank(member: Label): Promise<number | null>
}

const addScript = defineWriteWithTtl<string>('ZINCRBY')

/** KEYS: the board. ARGV: the last rank to return, counted from 0. Returns member, score, member, score… */
const topScript = defineScript<string[]>(
  `
  local board, lastRank = KEYS[1], ARGV[1]
  return redis.call('ZREVRANGE', board, '0', lastRank, 'WITHSCORES')`,
  { idempotent: true },
)

/** KEYS: the board. ARGV: the member. Returns its rank, counted from 0, or nil if it has no score. */
const rankScript = defineScript<number | null>(
  `
  local board, member = KEYS[1], ARGV[1]
  return redis.call('ZREVRANK', board, member)`,
  { idempotent: true },
)

const parseLength = integer(0, 10_000)

/**
 * Ranks members by the sum of their scores.
 *
 * @example
 * const board = leaderboard({ redis, name: 'products' })
 * await board.add(product.id)
 * await board.top(10) // [{ member: '7', score: 120 }, …]
 */
export function leaderboard(options: LeaderboardOptions): Leaderboard {
  const settings = parseOptions('leaderboard()', options, {
    ...commonOptions,
    name: storedName,
    ttl: optional(period, 0),
  })
  const redis = new ScopedClient(settings)
  const board = redis.key('lb1', settings.name)

  return {
    async add(member, by = 1) {
      const args = [
        settings.ttl,
        parseAmount(by, 'leaderboard add() score'),
        parseLabel(member, 'leaderboard add() member'),
      ]
      return Number(await redis.evalScript(addScript, [board], args))
    },

    async top(n = 10) {
      const length = parseLength(n, 'leaderboard top() length')
      // A length of 0 must not reach Redis, which reads a last rank of -1 as the whole board.
      const reply = length ? await redis.evalScript(topScript, [board], [length - 1]) : []
      return reply.flatMap((member, index) => (index % 2 ? [] : { member, score: Number(reply[index + 1]) }))
    },

    async rank(member) {
      const rank = await redis.evalScript(rankScript, [board], [parseLabel(member, 'leaderboard rank() member')])
      return rank === null ? null : rank + 1
    },
  }
}
