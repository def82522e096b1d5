const path = require('node:path')
const { filesIn, read } = require('../docs/manual')
const { checkout, run } = require('../support')

/** Each folder of lib/ with the folders that it may import, from the first and last columns of the manual's table. */
const allowed = Object.fromEntries(
  [...read('docs/architecture.md').matchAll(/^\| `([\w-]+)\/`.*\|(.*)\|$/gm)].map(([, folder, imports]) => [
    folder,
    imports.match(/[\w-]+/g) ?? [],
  ]),
)

/** The folder of lib/ that a path is in, or else the name of its file. */
const placeOf = (file) => path.parse(file.split(path.sep)[1]).name

const imports = filesIn('lib', '.ts').flatMap((file) =>
  (read(file).match(/(?<=(?:from |import |import\(|require\()')[^']+/g) ?? []).map((specifier) => ({
    file,
    specifier,
  })),
)

test('a folder imports just the folders that the manual says, and the shared files import none', () => {
  const found = {}
  for (const { file, specifier } of imports.filter(({ file }) => placeOf(file) !== 'index')) {
    const from = placeOf(file)
    const to = specifier.startsWith('.') ? placeOf(path.join(path.dirname(file), specifier)) : from
    found[from] ??= new Set()
    if (![from, 'errors', 'options', 'events'].includes(to)) found[from].add(to)
  }
  const expected = Object.entries({ ...allowed, options: [], events: [] }).map(([from, to]) => [from, new Set(to)])
  expect(found).toEqual(Object.fromEntries(expected))
})

test('a folder imports only those above it in the table, so there is no cycle', () => {
  const order = Object.keys(allowed)
  for (const [index, folder] of order.entries())
    expect(order.slice(0, index)).toEqual(expect.arrayContaining(allowed[folder]))
})

test('only redis/ imports ioredis', () => {
  const places = imports.filter(({ specifier }) => specifier === 'ioredis').map(({ file }) => placeOf(file))
  expect(new Set(places)).toEqual(new Set(['redis']))
})

test('the root entry point loads no optional peer', async () => {
  const script = `require('express-redis-kit'); console.log(Object.keys(require.cache).join('\\n'))`
  const loaded = await run(checkout, process.execPath, '-e', script)
  expect(loaded).toMatch(/node_modules.ioredis\b/)
  expect(loaded).not.toMatch(/node_modules.(pg|express-session)\b/)
})
