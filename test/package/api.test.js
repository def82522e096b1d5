// A program written against a release works in every later one. So these snapshots may gain lines, and lose none.
const fs = require('node:fs')
const path = require('node:path')
const manifest = require('../../package.json')
const { checkout } = require('../support')

const entries = Object.entries(manifest.exports).filter(([entry]) => entry !== './package.json')

/** The top-level statements of a declaration file, without comments. */
function statementsOf(file) {
  const text = fs.readFileSync(file, 'utf8').replace(/^ *\/\*\*.*?\*\/\n/gms, '')
  return text.split(/\n(?=\w)/).map((statement) => statement.trim())
}

function resolve(from, specifier) {
  const base = path.resolve(path.dirname(from), specifier.replace(/\.js$/, ''))
  return [`${base}.d.ts`, `${base}/index.d.ts`].find((file) => fs.existsSync(file))
}

/** Adds to `found` the declarations of `names` in `file` (all that it exports, by default), and all that they mention. */
function collect(file, names, found) {
  for (const statement of statementsOf(file)) {
    const [, listed, specifier] = statement.match(/^(?:import|export) (.*) from '(.*)'/s) ?? []
    const declared = statement.match(/^(?:export |declare |default )*\w+ (\w+)/)?.[1]
    if (specifier) {
      const offered = listed === '*' ? undefined : listed.match(/\w+/g)
      const wanted = names ? names.filter((name) => offered?.includes(name) ?? true) : offered
      const isUsed = names || statement.startsWith('export')
      if (specifier.startsWith('.') && isUsed) collect(resolve(file, specifier), wanted, found)
    } else if (
      (!names || names.includes(declared) || /^declare (global|module)/.test(statement)) &&
      !found.has(statement)
    ) {
      found.add(statement)
      collect(file, statement.match(/(?<![.\w])[A-Z]\w+|(?<=typeof )\w+/g) ?? [], found)
    }
  }
}

test('what each entry point exports', () => {
  const exported = entries.map(([entry]) => [entry, Object.keys(require(path.posix.join(manifest.name, entry))).sort()])
  expect(Object.fromEntries(exported)).toMatchSnapshot()
})

test('the types that a program can reach, none of which is any', () => {
  const found = new Set()
  for (const file of JSON.stringify(entries).match(/dist[\w/-]+\.d\.m?ts/g))
    collect(path.join(checkout, file), undefined, found)
  const declarations = [...found].sort().join('\n')
  expect(declarations).not.toMatch(/\bany\b/)
  expect(declarations).toMatchSnapshot()
})
