const { startRedis } = require('./servers')
const { main, run, setUp } = require('./set-up')

main(async () => {
  await setUp(['Redis'])
  const env = { ...process.env, REDIS_URL: (await startRedis()).url }
  await run([process.execPath, 'build/algorithms/compare.js', ...process.argv.slice(2)], { env })
})
