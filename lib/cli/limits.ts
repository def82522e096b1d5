import { listLimiters, openLimiter, type RecordedLimiter } from '../rate-limit/operate'
import type { Policy } from '../rate-limit/policy'
import type { LimitStatus } from '../rate-limit/types'
import type { Keys } from '../redis/batch'
import type { CommonSettings } from '../redis/scoped-client'
import type { SessionStore } from '../session/store/store'
import { clean, integer, optional, period } from '../shared/validate'
import { type Command, describeNothing, type Options, open, UsageError } from './command'
import { bar, formatCount, formatDuration, formatNumber, formatTimeLeft, table } from './output'
import { scan } from './scan'
import { openSessionStore } from './sessions'

const DEFAULT_ROWS = 20
const MAX_ROWS = 1000
/** The length of a session id from the kit, or from express-session. */
const ID_LENGTH = 32
const STATUS_HEADINGS = ['LIMIT', 'USED>', 'OF>', 'SHARE', 'RESETS IN>', 'BLOCKED FOR>']

interface Standing {
  client: string
  limits: LimitStatus[]
}

async function findLimiter(options: Options, name: string): Promise<RecordedLimiter> {
  const connection = await open(options)
  const limiter = await openLimiter(connection, clean(name))
  if (limiter) return limiter
  const names = (await listLimiters(connection)).map((other) => other.name)
  const known = names.length ? `There are: ${names.join(', ')}` : describeNone(connection)
  throw new UsageError(`No limiter is named ${name}. ${known}`)
}

const describeNone = ({ prefix }: CommonSettings) => describeNothing('No limiter has run lately', prefix)

function statusCells({ name, used, limit, resetMs, blockedMs }: LimitStatus): string[] {
  return [name, formatNumber(used), formatNumber(limit), bar(used, limit), ...[resetMs, blockedMs].map(formatTimeLeft)]
}

/** A limit or window that is a function of the request is null. */
function describePolicy({ name, algorithm, limit, window, blockFor }: Policy) {
  return { name, algorithm, limit: limit ?? null, window: window ?? null, blockForMs: blockFor }
}

const list: Command = {
  usage: 'limits list',
  summary: 'Lists the limiters that have run lately',
  async run(options) {
    const connection = await open(options)
    const limiters = (await listLimiters(connection)).map(({ name, policies }) => ({
      name,
      limits: policies.map(describePolicy),
    }))
    const rows = limiters.flatMap(({ name, limits }) =>
      limits.map(({ name: limitName = '-', limit, window, algorithm, blockForMs }) => [
        name,
        limitName,
        limit === null ? 'varies' : formatNumber(limit),
        typeof window === 'number' ? formatDuration(window) : (window ?? 'varies'),
        algorithm,
        formatDuration(blockForMs),
      ]),
    )
    const headings = ['NAME', 'LIMIT', 'ALLOWS>', 'WINDOW', 'ALGORITHM', 'BLOCKS FOR']
    if (rows.length === 0) return { json: limiters, lines: [], caveats: [describeNone(connection)] }
    return { json: limiters, lines: table(headings, rows) }
  },
}

const top: Command = {
  usage: 'limits top NAME',
  summary: "Ranks a limiter's clients by what they have used, and shows who is blocked",
  details: 'It scans all keys.',
  options: {
    rows: { value: 'N', help: `how many clients to show, and as many blocked ones (default ${DEFAULT_ROWS})` },
    watch: { help: 'show it again every few seconds, until you press Ctrl-C' },
  },
  async run(options, name) {
    const rowCount = optional(integer(1, MAX_ROWS), DEFAULT_ROWS)(options.values.rows, '--rows')
    const limiter = await findLimiter(options, name)
    const connection = await open(options)
    const most = (field: 'used' | 'blockedMs') => (one: Standing) =>
      Math.max(...one.limits.map((limit) => limit[field]))
    const [used, blockedMs] = [most('used'), most('blockedMs')]
    const keepBest = (all: Standing[], score: (one: Standing) => number) =>
      [...new Map(all.map((one) => [one.client, one])).values()].sort((a, b) => score(b) - score(a)).slice(0, rowCount)

    let [heaviest, blocked]: [Standing[], Standing[]] = [[], []]
    const counts = { clientCount: 0, blockedCount: 0 }
    const gaps = await scan(connection, limiter.keyPattern, async (keys) => {
      const standings = await Promise.all(keys.map(limiter.inspectScanned))
      const found = standings.filter((one): one is Standing => Boolean(one?.limits.length))
      counts.clientCount += found.length
      counts.blockedCount += found.filter(blockedMs).length
      heaviest = keepBest([...heaviest, ...found], used)
      blocked = keepBest([...blocked, ...found.filter(blockedMs)], blockedMs)
    })

    const shown = [...heaviest, ...blocked.filter(({ client }) => !heaviest.some((one) => one.client === client))]
    const sessionStore = openSessionStore(connection)
    const clients = await Promise.all(
      shown.map(async ({ client, limits }) => ({ client: await hideSessionIds(sessionStore, client), limits })),
    )
    const rows = clients.flatMap(({ client, limits }) => limits.map((limit) => [client, ...statusCells(limit)]))
    const total = `${formatCount(counts.clientCount, 'client')}, ${formatNumber(counts.blockedCount)} blocked`
    const lines = rows.length ? [...table(['CLIENT', ...STATUS_HEADINGS], rows), ''] : []
    if (rows.length > 0 || gaps.length === 0) lines.push(total)
    return { json: { clients, ...counts, gaps }, lines: [...lines, ...gaps], hasFailed: gaps.length > 0 }
  },
}

/** An app may limit by session id, alone or as a part of a longer key, such as a whole cookie. */
async function hideSessionIds({ redis, records }: SessionStore, client: string): Promise<string> {
  // An id may touch other letters, as in `s%3A`, so every stretch of its length is tried too.
  const stretches = Array.from(client.matchAll(new RegExp(`(?=([\\w-]{${ID_LENGTH}}))`, 'g')), ([, id = '']) => id)
  const words = client.split(/%[\dA-F]{2}|[^\w-]/i).filter((word) => word.length >= 16)
  const candidates = [client, ...words, ...stretches]
  const stored = await redis.mgetText(candidates.map((id) => records.key(id)) as Keys)
  return candidates.reduce(
    (text, id, index) => (stored[index] === null ? text : text.replaceAll(id, '(a session)')),
    client,
  )
}

const inspect: Command = {
  usage: 'limits inspect NAME KEY',
  summary: "Shows one client's standing",
  details: 'KEY is what keyGenerator returns, or an IP address. --json prints what inspect() returns.',
  async run(options, name, key) {
    const limits = await (await findLimiter(options, name)).inspect(key)
    return { json: limits, lines: table(STATUS_HEADINGS, limits.map(statusCells)) }
  },
}

const reset: Command = {
  usage: 'limits reset NAME KEY',
  summary: 'Gives a client its whole allowance back, and lifts its block',
  details: 'An instance that has just denied the client goes on for a second at most.',
  async run(options, name, key) {
    const limiter = await findLimiter(options, name)
    const cleared = (await limiter.inspect(key)).filter(({ used, blockedMs }) => used > 0 || blockedMs > 0)
    await limiter.reset(key)
    const facts = cleared
      .filter(({ used }) => used > 0)
      .map((limit) => `${formatNumber(limit.used)} used of ${limit.name}`)
    if (cleared.some(({ blockedMs }) => blockedMs > 0)) facts.push('a block')
    const line = facts.length
      ? `Cleared ${facts.join(', and ')}`
      : 'Nothing to clear: the client had used nothing, and was not blocked'
    return { json: { cleared }, lines: [line] }
  },
}

const block: Command = {
  usage: 'limits block NAME KEY DURATION',
  summary: 'Denies a client for a time such as 1h, or until a reset',
  details: 'A block that would last longer already is kept.',
  async run(options, name, key, duration) {
    period(duration, 'DURATION')
    const limiter = await findLimiter(options, name)
    await limiter.block(key, duration)
    const blockedMs = Math.max(...(await limiter.inspect(key)).map((limit) => limit.blockedMs))
    return { json: { blockedMs }, lines: [`Blocked the client of ${name} for ${formatTimeLeft(blockedMs)}`] }
  },
}

export const limits = [list, top, inspect, reset, block]
