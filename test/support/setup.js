const { runCleanups } = require('./cleanup')
const { stopServers } = require('../../scripts/servers')

// The tests use only servers that they start, whatever the environment names.
for (const name of Object.keys(process.env))
  if (/^(REDIS_URL|DATABASE_URL|PG[A-Z]+)$/.test(name)) delete process.env[name]

afterAll(async () => {
  await runCleanups()
  await stopServers()
})
