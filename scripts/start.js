const fs = require('node:fs')
const path = require('node:path')
const { startPostgres, startRedis } = require('./servers')
const { main, run, setUp } = require('./set-up')

const SERVERS = [
  { name: 'Redis', variable: 'REDIS_URL', start: startRedis },
  { name: 'Postgres', variable: 'DATABASE_URL', start: startPostgres },
]

main(async () => {
  const env = { ...process.env }
  const throwaways = SERVERS.filter(({ variable }) => !env[variable]?.trim())
  await setUp(throwaways.map(({ name }) => name))
  for (const { name, variable, start } of throwaways) {
    console.log(`Starting a throwaway ${name} (set ${variable} to use your own)…`)
    env[variable] = (await start()).url
  }
  // npx makes the command executable only the first time, and a new build loses that.
  fs.chmodSync(path.join(__dirname, '../dist/cli/main.js'), 0o755)
  // The user's own address may hold a password, so it is not printed.
  const isThrowaway = throwaways.some(({ name }) => name === 'Redis')
  console.log(`\nTo look inside Redis, run these in this folder${isThrowaway ? '' : ', with the same REDIS_URL'}:`)
  for (const command of ['status', 'limits top school', 'sessions list 1']) {
    console.log(`  npx express-redis-kit ${command}${isThrowaway ? ` --redis ${env.REDIS_URL}` : ''}`)
  }
  await run([process.execPath, 'build/school/server.js'], { env })
})
