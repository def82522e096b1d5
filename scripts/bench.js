// npm run bench -- [--cpu] [--node 24] [--against commit]... [scenario]...
// docs/performance.md has the other options.
const { createHash } = require('node:crypto')
const fs = require('node:fs')
const path = require('node:path')
const { parseArgs } = require('node:util')
const { find, install, nodeOfVersion } = require('./binaries')
const { buildCommit } = require('./commits')
const { installPackages, main, run, tool } = require('./set-up')

/**
 * Compiles a project into a folder that is named after its sources, unless that exists. So a run keeps its code,
 * whatever is edited, compiled or measured beside it.
 * @param {string} project @param {string} sources @param {{ recursive: boolean }} depth
 */
async function compile(project, sources, depth) {
  const hash = createHash('sha256')
  for (const file of fs.readdirSync(sources, { ...depth, encoding: 'utf8' }).sort()) {
    if (file.endsWith('.ts')) hash.update(file).update(fs.readFileSync(path.join(sources, file)))
  }
  const folder = path.resolve('build', 'measured', hash.digest('hex').slice(0, 16))
  if (fs.existsSync(folder)) return folder

  const unfinished = `${folder}-${process.pid}`
  await run([tool('tsc'), '-p', project, '--noCheck', '--declaration', 'false', '--outDir', unfinished])
  if (fs.existsSync(folder)) fs.rmSync(unfinished, { recursive: true })
  else fs.renameSync(unfinished, folder)
  return folder
}

main(async () => {
  const { values, positionals } = parseArgs({
    allowPositionals: true,
    options: {
      cpu: { type: 'boolean', default: false },
      node: { type: 'string', default: find('micromamba') && '24' },
      against: { type: 'string', multiple: true, default: [] },
      'no-peers': { type: 'boolean', default: false },
      dictionary: { type: 'boolean', default: false },
      copies: { type: 'string' },
      inject: { type: 'string' },
      rounds: { type: 'string' },
      repeat: { type: 'string', default: '1' },
      chart: { type: 'string', default: 'build/benchmark.svg' },
    },
  })
  /** @param {'copies' | 'inject' | 'rounds' | 'repeat'} option */
  const count = (option) => {
    const text = values[option]
    if (text !== undefined && !/^[1-9]\d*$/.test(text)) throw new Error(`--${option} takes a whole number from 1.`)
    return text && Number(text)
  }
  const counts = { copies: count('copies'), inject: count('inject'), rounds: count('rounds'), repeat: count('repeat') }

  install(values.cpu ? ['Redis'] : ['Redis', 'Postgres', 'wrk'])
  // Installing again would take the packages away from a run beside this one.
  if (!fs.existsSync(tool('tsc'))) await installPackages()
  if (!values['no-peers']) await installPackages(path.resolve('examples', 'benchmark', 'peers'))
  const options = {
    ...counts,
    scenarios: positionals,
    cpu: values.cpu,
    peers: !values['no-peers'],
    dictionary: values.dictionary,
    chart: values.chart,
    node: nodeOfVersion(values.node),
    commits: values.against.map((commit) => buildCommit(commit)),
    checkout: await compile('.', 'lib', { recursive: true }),
  }
  const examples = await compile('examples', path.join('examples', 'benchmark'), { recursive: false })
  const env = { ...process.env, BENCHMARK: JSON.stringify(options) }
  await run([process.execPath, path.join(examples, 'benchmark', 'main.js')], { env })
})
