// npm run soak -- [--operations 1000000] [--seed 1] [--topology server|sentinel|cluster] [--node 24] [--groups 6]
//                 [--only 'short freeze'] [--plant 'lost update']
const { parseArgs } = require('node:util')
const { nodeOfVersion } = require('./binaries')
const { main, run, setUp } = require('./set-up')

main(async () => {
  const { values } = parseArgs({ strict: false, options: { node: { type: 'string' } } })
  await setUp(['Redis'])
  // With a larger young generation, fewer objects of the requests in flight live long enough to be copied.
  const env = { ...process.env, NODE_OPTIONS: `--max-semi-space-size=64 ${process.env.NODE_OPTIONS ?? ''}` }
  await run([nodeOfVersion(values.node?.toString()), 'test/soak/main.js', ...process.argv.slice(2)], { env })
})
