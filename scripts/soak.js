// npm run soak -- [--operations 1000000] [--seed 1] [--topology server|cluster] [--plant 1..5]
const { main, run, setUp } = require('./set-up')

main(async () => {
  await setUp(['Redis'])
  await run([process.execPath, 'test/soak/main.js', ...process.argv.slice(2)])
})
