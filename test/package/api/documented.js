const { execFileSync } = require('node:child_process')
const { RELEASE } = require('../../../scripts/commits')

const FOR_CONTRIBUTORS = ['architecture', 'testing', 'experiments', 'performance']

/** The text of the release's files that match git's `patterns`. */
const readRelease = (...patterns) =>
  execFileSync('git', ['grep', '-h', '', RELEASE, '--', ...patterns], { cwd: __dirname, encoding: 'utf8' })

const manual = readRelease(':/README.md', ':/docs/*.md', ...FOR_CONTRIBUTORS.map((page) => `:/!docs/${page}.md`))
const examples = readRelease(':/examples/recipes', ':/examples/school/*.ts')
const words = new Set(`${manual.match(/^```.*?^```|`[^`\n]+`/gms)} ${examples}`.match(/\w+/g))

/**
 * Whether the release's user docs show a name in code. An export is given as `./cache createCache`. What has no name, such
 * as an index signature, belongs to its owner.
 */
const isDocumented = (name) => words.has(/\w+$/.exec(name)?.[0]) || !/\w$/.test(name)

module.exports = { isDocumented }
