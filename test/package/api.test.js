// A program that follows the last release's docs keeps working, but for the breaks that the changelog explains.
const fs = require('node:fs')
const path = require('node:path')
const { atEnd, checkout, loadRelease, releaseFolder, run } = require('../support')
const { isDocumented } = require('./api/documented')
const INTENDED_BREAKS = require('./api/intended-breaks')

jest.setTimeout(120_000)

const release = releaseFolder()
const entries = Object.keys(require(path.join(release, 'package.json')).exports).filter((name) => !/json$/.test(name))

/** For each package, what would stop a program for the release from compiling against it, and each `any`. */
async function compareWithRelease(...packages) {
  return JSON.parse(await run(checkout, process.execPath, 'test/package/api/compare.mjs', release, ...packages))
}

/** The documented exports that an entry point lacks at run time, in the words of the comparison of types. */
function findMissingExports(entry) {
  const [before, after] = [loadRelease(entry), require(path.posix.join('express-redis-kit', entry))]
  const missing = Object.keys(before).filter((name) => isDocumented(name) && typeof before[name] !== typeof after[name])
  if (typeof before !== typeof after) missing.push('(the module)')
  return missing.map((name) => `${entry} ${name} is gone`)
}

test('documented names accept and give what they did, and no type is any', async () => {
  const found = [...entries.flatMap(findMissingExports), ...(await compareWithRelease(checkout)).flat()]
  expect(found.filter((finding) => !INTENDED_BREAKS.some(([pattern]) => pattern.test(finding)))).toEqual([])

  const changelog = fs.readFileSync(path.join(checkout, 'CHANGELOG.md'), 'utf8').replace(/\s+/g, ' ')
  for (const [pattern, words] of INTENDED_BREAKS) {
    expect(found).toContainEqual(expect.stringMatching(pattern))
    expect(changelog).toContain(words)
  }
})

describe("the check, on edited copies of the release's declarations", () => {
  /** The copy is inside the checkout, where it finds the peers' types. */
  function editedRelease(edits) {
    const copy = fs.mkdtempSync(path.join(checkout, 'build', 'edited-release-'))
    atEnd(() => fs.rmSync(copy, { recursive: true }))
    const declarations = fs.readdirSync(path.join(release, 'dist'), { recursive: true }).filter((f) => /\.ts$/.test(f))
    const unused = new Set(edits)
    for (const file of ['package.json', ...declarations.map((name) => path.join('dist', name))]) {
      let text = fs.readFileSync(path.join(release, file), 'utf8')
      for (const edit of edits) {
        const edited = text.replaceAll(edit[0], edit[1])
        if (edited !== text) unused.delete(edit)
        text = edited
      }
      fs.mkdirSync(path.dirname(path.join(copy, file)), { recursive: true })
      fs.writeFileSync(path.join(copy, file), text)
    }
    expect([...unused]).toEqual([])
    return copy
  }

  test('allows additions, moved files, and changes to names that the docs do not show', async () => {
    const copy = editedRelease([
      [/\bFromRequest\b/g, 'PerRequest'],
      [/\bLoadLimits\b/g, 'Bounds'],
      [/\bLeaderboardOptions\b/g, 'BoardOptions'],
      ['./create-limiter', './limiter'],
      ['maxPerUser?: number', 'added?: number; maxPerUser?: string | number'],
      ['retryAfterMs: number;', 'retryAfterMs: number; added: string;'],
      ['clear(): Promise<void>;', 'clear(options?: object): Promise<void>; added(): void;'],
    ])
    const folder = path.join(copy, 'dist', 'rate-limit')
    fs.renameSync(path.join(folder, 'create-limiter.d.ts'), path.join(folder, 'limiter.d.ts'))
    expect(await compareWithRelease(copy)).toEqual([[]])
  })

  test('finds each kind of break', async () => {
    const breaks = [
      [/\bipKeyGenerator\b/g, 'ipKey', '. ipKeyGenerator is gone'],
      [/\bKitError\b/g, 'Failure', 'type . KitError is gone'],
      ['dryRun?: boolean;', '', '. rateLimit(#1).dryRun is gone'],
      ['allowReload?:', 'allowReload:', '. responseCache(#1).allowReload is now required'],
      ["'draft-6' | ", '', '. rateLimit(#1).standardHeaders no longer accepts "draft-6"'],
      ['rank(member: Label)', 'rank(member: string)', '. leaderboard().rank(#1) no longer accepts number'],
      ['peek(key: Keys, cost?:', 'peek(key: Keys, cost:', '. createLimiter().peek requires another argument'],
      [
        'retryAfterMs: number;',
        'retryAfterMs?: number;',
        '. createLimiter().consume().retryAfterMs may now be undefined',
      ],
      ['counts: Map<string, number>', 'counts: Map<string, any>', '. writeBehind().flush().counts is any'],
      ['rateLimit?: RateLimitInfo;', '', 'req.rateLimit is gone'],
    ]
    const [found] = await compareWithRelease(editedRelease(breaks))
    expect(found).toEqual(expect.arrayContaining(breaks.map(([, , finding]) => finding)))
  })
})
