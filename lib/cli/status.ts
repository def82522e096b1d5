import { withDeadline } from '../redis/deadline'
import { type Health, health } from '../redis/health'
import { escapePattern } from '../redis/keys'
import { type CommonSettings, ScopedClient } from '../redis/scoped-client'
import { type Command, describeNothing, open, type Result, UsageError } from './command'
import { parseInfo } from './doctor/server-checks'
import { bar, formatBytes, formatNumber, table } from './output'
import { forEachKey, listShards, PARTS, partOf, scan } from './scan'

interface Usage {
  keys: number
  /** Undefined if the server lacks or forbids MEMORY USAGE. */
  bytes: number | undefined
}

export const status: Command = {
  usage: 'status',
  summary: "Shows Redis's health, then the keys and memory of each part",
  details: 'It scans all keys. The exit code is 1 unless Redis is up and the scan has covered every shard.',
  async run(options) {
    const connection = await open(options).catch((error: Error) => error)
    if (connection instanceof UsageError) throw connection
    if (connection instanceof Error) return describeHealth({ status: 'down', reason: connection.message })
    const { redis, prefix, timeout } = connection
    const state = await health(redis, { prefix, timeout })
    const head = describeHealth(state)
    if (state.status === 'down') return head

    const parts = Object.fromEntries(PARTS.map((part): [string, Usage] => [part, { keys: 0, bytes: 0 }]))
    const gaps = await scan(connection, `${escapePattern(prefix)}*`, async (keys, master) => {
      const sizes = await forEachKey(master, keys, (key) => ['MEMORY', 'USAGE', key])
      keys.forEach((key, index) => {
        const usage = parts[partOf(key, prefix) ?? '']
        const size = sizes[index]
        if (!usage) return
        usage.keys++
        usage.bytes = size === undefined || usage.bytes === undefined ? undefined : usage.bytes + Number(size)
      })
    })
    const memory = await readMemory(connection)
    const hasKeys = Object.values(parts).some(({ keys }) => keys > 0)
    const hasCounts = gaps.length === 0 || hasKeys
    const lines = [
      ...head.lines,
      ...describeMemory(memory),
      ...(hasCounts ? ['', ...describeParts(parts, memory)] : []),
    ]
    return {
      json: { ...state, memory, parts: hasCounts ? parts : undefined, gaps },
      lines: [...lines, ...gaps],
      caveats: hasCounts && !hasKeys ? [describeNothing('The kit has no key', prefix)] : [],
      hasFailed: head.hasFailed || gaps.length > 0,
    }
  },
}

function describeHealth(state: Health): Result {
  const line = `Redis is ${state.status}${state.reason ? `. ${state.reason}` : ''}`
  return { json: state, lines: [line], hasFailed: state.status !== 'up' }
}

interface Memory {
  keys: number
  usedBytes: number
  /** 0 if there is no limit. */
  maxBytes: number
  policy: string | undefined
}

/** The sum over the masters, or undefined if one of them does not tell. A proxy would tell of one shard only. */
async function readMemory(connection: CommonSettings): Promise<Memory | undefined> {
  if (await new ScopedClient(connection).isShardedBehindAddress()) return undefined
  const memory: Memory = { keys: 0, usedBytes: 0, maxBytes: 0, policy: undefined }
  for (const { master } of listShards(connection)) {
    if (!master) return undefined
    const asking = () => Promise.all([master.info('memory'), master.dbsize()])
    const [text = '', keys = 0] = await withDeadline(connection.timeout, asking).catch(() => [])
    const { used_memory: used, maxmemory = 0, maxmemory_policy: policy } = parseInfo(text)
    if (!used) return undefined
    memory.keys += keys
    memory.usedBytes += Number(used)
    memory.maxBytes += Number(maxmemory)
    memory.policy = policy
  }
  return memory
}

function describeMemory(memory: Memory | undefined): string[] {
  if (!memory) return []
  const { usedBytes, maxBytes, policy } = memory
  const limit = maxBytes ? ` of ${formatBytes(maxBytes)} (${policy})  ${bar(usedBytes, maxBytes)}` : ', with no limit'
  return [`It uses ${formatBytes(usedBytes)}${limit}`]
}

function describeParts(parts: Record<string, Usage>, memory: Memory | undefined): string[] {
  const rows = Object.entries(parts)
  const sum = (field: keyof Usage) => rows.reduce((total, [, usage]) => total + (usage[field] ?? Number.NaN), 0)
  const whole = Math.max(memory?.usedBytes ?? 0, sum('bytes'))
  const rest = Number.isNaN(whole) ? undefined : whole - sum('bytes')
  if (memory) rows.push(['the rest of Redis', { keys: Math.max(0, memory.keys - sum('keys')), bytes: rest }])
  return table(
    ['PART', 'KEYS>', 'MEMORY>', 'SHARE'],
    rows.map(([name, { keys, bytes }]) => [name, formatNumber(keys), formatBytes(bytes), bar(bytes, whole)]),
  )
}
