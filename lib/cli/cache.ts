import { createInterface } from 'node:readline'
import { parseName, parseTags } from '../cache/options'
import { Store } from '../cache/store'
import { escapePattern } from '../redis/keys'
import { describeAddress } from '../redis/topology'
import { extractPath } from '../response-cache/key'
import { type Command, describeNothing, open, UsageError } from './command'
import { escapeControls, formatCount } from './output'
import { forEachKey, partOf, scan } from './scan'

const invalidate: Command = {
  usage: 'cache invalidate',
  summary: 'Invalidates values and pages by a tag, a key or a path',
  details:
    "Each option may be given several times. The app's cache:invalidated event is not published, so no CDN is purged.",
  options: {
    tag: { value: 'T', multiple: true, help: 'all values and pages with this tag' },
    key: { value: 'K', multiple: true, help: "the data cache's value under this key, and all that was made from it" },
    path: { value: 'P', multiple: true, help: 'all pages at this path or URL, whatever their query' },
  },
  async run(options) {
    const { tag = [], key = [], path = [] } = options.values as Record<string, string[] | undefined>
    if (tag.length + key.length + path.length === 0) throw new UsageError('Give --tag, --key or --path')
    const notPath = path.find((text) => !/^(\/|https?:\/\/)/i.test(text))
    if (notPath !== undefined) throw new UsageError('--path must start with a slash, or be a whole URL')
    const { redis, keys, invalidate } = new Store(await open(options))
    const targets = [
      ...parseTags(tag, '--tag').map((name) => {
        const [stored = ''] = keys.namedTags([name])
        return { by: 'tag', name, stored, end: () => invalidate.tags([stored]) }
      }),
      ...key.map((name) => {
        const stored = keys.value(parseName(name, '--key'))
        return { by: 'key', name, stored, end: () => invalidate.key(stored) }
      }),
      ...path.map(extractPath).map((name) => {
        return { by: 'path', name, stored: keys.pathTag(name), end: () => invalidate.paths([name]) }
      }),
    ]
    const invalidated = []
    for (const { by, name, stored, end } of targets) {
      const [found] = await redis.mget([stored])
      await end()
      invalidated.push({ by, name, wasCached: found !== null })
    }
    const lines = invalidated.map(({ by, name, wasCached }) =>
      wasCached
        ? `Invalidated the ${by} ${name}`
        : `Invalidated the ${by} ${name}, but nothing was cached with it under the prefix ${redis.prefix}`,
    )
    return { json: { invalidated }, lines }
  },
}

const clear: Command = {
  usage: 'cache clear',
  summary: 'Invalidates all values and pages, and gives their memory back',
  details: 'Sessions, limits and counters stay. The database then gets every load at once.',
  options: { yes: { help: 'do not ask first' } },
  async run(options) {
    const connection = await open(options)
    const { prefix } = connection
    const question = `Clear all cached values and pages under ${prefix} at ${describeAddress(connection.redis)}? [y/N] `
    if (!options.values.yes && !(await confirm(question)))
      return {
        json: { cleared: false },
        lines: ['Nothing was cleared. To skip the question, give --yes'],
        hasFailed: true,
      }

    // This makes every entry invalid at once. The scan only frees memory.
    const store = new Store(connection)
    await store.invalidate.all()
    const builtIn = new Set([store.keys.log, ...store.keys.clearTags])
    let deletedKeys = 0
    const gaps = await scan(connection, `${escapePattern(prefix)}c*`, async (keys, master) => {
      const own = keys.filter((key) => partOf(key, prefix) === 'caches' && !builtIn.has(key))
      deletedKeys += (await forEachKey(master, own, (key) => ['UNLINK', key])).filter(Boolean).length
    })
    const rest = gaps.length ? ['The other entries are invalid too, and free their memory as they expire', ...gaps] : []
    return {
      json: { cleared: true, deletedKeys, gaps },
      lines: [`Cleared the caches, and deleted ${formatCount(deletedKeys, 'key')}`, ...rest],
      caveats: deletedKeys + gaps.length === 0 ? [describeNothing('Nothing was cached', prefix)] : [],
      hasFailed: gaps.length > 0,
    }
  },
}

/** The end of the input counts as no. */
async function confirm(question: string): Promise<boolean> {
  process.stderr.write(escapeControls(question))
  for await (const answer of createInterface({ input: process.stdin })) return /^y(es)?$/i.test(answer.trim())
  process.stderr.write('\n')
  return false
}

export const cache = [invalidate, clear]
