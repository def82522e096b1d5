const { startPostgres, startRedis } = require('./servers')
const { main, run, setUp } = require('./set-up')

// The experiments empty Redis and overwrite tables, so they never use the servers that the environment names.
main(async () => {
  await setUp(['Redis', 'Postgres'])
  console.log('Starting a throwaway Redis and Postgres…')
  const [redis, postgres] = await Promise.all([startRedis(), startPostgres()])
  const env = { ...process.env, THROWAWAY_REDIS_URL: redis.url, THROWAWAY_POSTGRES_URL: postgres.url }
  await run([process.execPath, '--expose-gc', 'build/experiments/main.js', ...process.argv.slice(2)], { env })
})
