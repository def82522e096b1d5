const { spawn } = require('node:child_process')
const fs = require('node:fs')
const path = require('node:path')
const express = require('express')
const { createCache } = require('express-redis-kit')
const request = require('supertest')
const { atEnd, checkout, emptyFolder, listen, run, secret, startRedis, until, useRedis } = require('../support')
const { freePort } = require('../../scripts/servers')
const { read } = require('./manual')
const { runExample } = require('./run-example')

const PAGE = 'docs/recipes.md'
const world = useRedis()

test('a CDN gets a lifetime, the tags, and their invalidation', async () => {
  const [app, purgeCdn] = [express(), jest.fn(async () => {})]
  await runExample(PAGE, 'Put a CDN in front', { app, redis: world.redis, purgeCdn })
  const client = request(await listen(app))
  const get = () =>
    client
      .get('/news')
      .expect('Surrogate-Key', 'news')
      .expect('Cache-Control', /s-maxage=300/)
  await get().expect('Cache-Status', /stored/)
  await get().expect('Cache-Status', /hit/).expect('Age', /^\d+$/)
  await createCache({ redis: world.redis }).invalidateTags(['news'])
  expect(purgeCdn.mock.calls).toEqual([[{ tags: ['news'], paths: [], all: false }]])
  await get().expect('Cache-Status', /stored/)
})

test("GraphQL resolvers keep users apart, and a mutation reaches all of one user's filters", async () => {
  let loads = 0
  const { resolvers } = await runExample(PAGE, 'Cache GraphQL resolvers', {
    cache: createCache({ redis: world.redis }),
    findOrders: async (userId, filter) => `${userId} ${filter?.status} ${++loads}`,
    cancelOrder: async () => {},
  })
  // graphql-js makes input objects without a prototype.
  const orders = (userId, status) =>
    resolvers.Query.orders(null, { filter: status && { __proto__: null, status } }, { userId })
  const readAll = async () => [await orders('ann', 'open'), await orders('ann'), await orders('bob', 'open')]
  for (const _ of [1, 2]) expect(await readAll()).toEqual(['ann open 1', 'ann undefined 2', 'bob open 3'])
  await resolvers.Mutation.cancelOrder(null, { id: 1 }, { userId: 'ann' })
  expect(await readAll()).toEqual(['ann open 4', 'ann undefined 5', 'bob open 3'])
  expect(() => orders(undefined)).toThrow('Sign in first')
})

test.each(['cjs', 'esm'])('the quick start serves from a bundle in %s, with no package beside it', async (format) => {
  const [source, alone] = [emptyFolder(), emptyFolder()]
  fs.writeFileSync(path.join(source, 'app.mjs'), read('README.md').match(/^```js\n(.*?)^```/ms)[1])
  fs.mkdirSync(path.join(source, 'node_modules'))
  fs.symlinkSync(checkout, path.join(source, 'node_modules/express-redis-kit'))
  fs.symlinkSync(path.join(checkout, 'node_modules/express'), path.join(source, 'node_modules/express'))

  const flags = read(PAGE)
    .match(/^npx esbuild (.*) --outfile/m)[1]
    .split(' ')
  if (format === 'esm') flags.push('--format=esm', `--banner:js=${read(PAGE).match(/--banner:js="(.*?)"/)[1]}`)
  const bundle = path.join(alone, format === 'esm' ? 'app.mjs' : 'app.cjs')
  // vitest installs esbuild.
  await run(source, path.join(checkout, 'node_modules/.bin/esbuild'), ...flags, `--outfile=${bundle}`)

  const env = { REDIS_URL: (await startRedis()).url, PORT: await freePort(), SESSION_SECRET: secret }
  const app = spawn(process.execPath, [bundle], { cwd: alone, env, stdio: 'inherit' })
  atEnd(() => app.kill())
  const browser = request.agent(`http://127.0.0.1:${env.PORT}`)
  await until(
    () =>
      browser.get('/time').then(
        ({ ok }) => ok,
        () => false,
      ),
    20_000,
  )
  await browser.get('/time').expect('Cache-Status', /hit/).expect('X-RateLimit-Limit', '100')
  for (const visits of [1, 2]) await browser.get('/').expect({ visits })
})
