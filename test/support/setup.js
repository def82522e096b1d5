const diagnostics = require('node:diagnostics_channel')
const fs = require('node:fs')
const path = require('node:path')
const { find } = require('../../scripts/binaries')
const { emptyFolder } = require('./checkout')
const { runCleanups } = require('./cleanup')
const { stopServers } = require('../../scripts/servers')

// The tests use only servers that they start, whatever the environment names.
for (const name of Object.keys(process.env))
  if (/^((TEST_)?REDIS_URL|DATABASE_URL|PG[A-Z]+)$/.test(name)) delete process.env[name]

// npm passes its own project's place down in the environment.
delete process.env.npm_config_local_prefix

// startTestRedis takes the first server on the PATH, which must be the matrix's, or the one that `npm test` found.
// A folder with only a link keeps the server's neighbours, such as openssl, from hiding other programs.
const folder = emptyFolder()
fs.symlinkSync(path.resolve(process.env.REDIS_SERVER ?? find('redis-server')), path.join(folder, 'redis-server'))
process.env.PATH = folder + path.delimiter + process.env.PATH

// Channels belong to the process, so what the demo or an example subscribes to would outlast its test file.
const { subscribe } = diagnostics
const subscriptions = []
diagnostics.subscribe = (...subscription) => {
  subscriptions.push(subscription)
  subscribe(...subscription)
}

afterAll(async () => {
  diagnostics.subscribe = subscribe
  for (const subscription of subscriptions) diagnostics.unsubscribe(...subscription)
  await runCleanups()
  await stopServers()
})
