// npm run test:matrix -- [name ...]: the tests, on the oldest and the newest versions that the package claims.
const fs = require('node:fs')
const path = require('node:path')
const { fromCondaForge } = require('./binaries')
const { buildCommit, FIRST_RELEASE, RELEASE } = require('./commits')
const { main, run, setUp } = require('./set-up')

/** @type {Record<string, { node: string, server: string, packages: string[], skipped?: string[] }>} */
const COMBINATIONS = {
  oldest: {
    node: 'nodejs=20',
    server: 'redis-server=6.2',
    packages: ['express@4.21.0', 'ioredis@5.4.1', 'pg@8.13.0', 'express-session@1.18.0'],
    // The demo is an Express 5 app.
    skipped: ['test/school/'],
  },
  valkey: { node: 'nodejs=22', server: 'valkey-server=9', packages: ['express@5.0.0', 'ioredis@5'] },
  newest: { node: 'nodejs=26', server: 'redis-server=8', packages: ['express@5', 'ioredis@6'] },
}

/** These test the checkout and its tools, which no version in the matrix changes. */
const SKIPPED = ['test/package/', 'test/docs/', 'test/school/command']
const COPIED =
  'README.md package.json package-lock.json tsconfig.json jest.config.js dist build docs examples scripts test'

main(async () => {
  const chosen = process.argv.slice(2)
  const unknown = chosen.find((name) => !(name in COMBINATIONS))
  if (unknown) throw new Error(`No combination is named ${unknown}. There are ${Object.keys(COMBINATIONS).join(', ')}.`)
  await setUp(['Redis', 'Postgres'])
  const checkout = path.join(__dirname, '..')
  const releases = [FIRST_RELEASE, RELEASE].map(buildCommit)
  const results = []
  for (const [name, { node, server, packages, skipped = [] }] of Object.entries(COMBINATIONS)) {
    if (chosen.length && !chosen.includes(name)) continue
    const title = [node, server, ...packages].join(', ')
    console.log(`\n${name}: ${title}`)
    const cwd = path.join(checkout, '.matrix', name)
    for (const entry of COPIED.split(' ')) {
      fs.rmSync(path.join(cwd, entry), { recursive: true, force: true })
      const filter = (/** @type {string} */ file) => !['node_modules', 'commits'].includes(path.basename(file))
      fs.cpSync(path.join(checkout, entry), path.join(cwd, entry), { recursive: true, filter })
    }
    // In their copies, the releases run on this combination's peers.
    for (const release of releases)
      fs.cpSync(release, path.join(cwd, path.relative(checkout, release)), { recursive: true })
    fs.rmSync(path.join(cwd, '.servers'), { force: true })
    fs.symlinkSync(path.join(checkout, '.servers'), path.join(cwd, '.servers'))
    await run(['npm', 'install', '--ignore-scripts', '--legacy-peer-deps', '--save-dev', ...packages], { cwd })

    const env = { ...process.env, REDIS_SERVER: fromCondaForge(server.replace(/=.*/, ''), server) }
    const jest = [fromCondaForge('node', node), 'node_modules/jest/bin/jest.js']
    const passed = await run([...jest, '--testPathIgnorePatterns', ...SKIPPED, ...skipped], { cwd, env }).then(
      () => true,
      () => false,
    )
    results.push(`${passed ? 'passed' : 'FAILED'}  ${title}`)
    if (!passed) process.exitCode = 1
  }
  console.log(`\n${results.join('\n')}`)
})
