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
  await run([process.execPath, 'build/school/server.js'], { env })
})
