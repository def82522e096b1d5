const { main, run, setUp, tool } = require('./set-up')

main(async () => {
  await setUp(['Redis', 'Postgres'])
  await run([tool('jest'), ...process.argv.slice(2)])
})
