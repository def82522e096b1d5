const express = require('express')
const request = require('supertest')
const { age, connect, countCommands, times, until, useCaches } = require('../support')
const { runExample } = require('./run-example')

const world = useCaches()
let shop
let cache

beforeEach(async () => {
  // The examples that make their own cache use the default prefix.
  world.prefix = 'erk:'
  await world.redis.flushall()
  cache = await world.open()
  const names = new Map([
    [1, 'Desk'],
    [2, 'Chair'],
    [7, 'Light'],
  ])
  const find = (id) => (names.has(Number(id)) ? { id: Number(id), name: names.get(Number(id)) } : null)
  shop = {
    app: express(),
    redis: await connect(world.server.url),
    cache,
    id: 7,
    findProduct: jest.fn(async (id) => find(id)),
    findProducts: jest.fn(async (ids) => ids.map(find).filter(Boolean)),
    findBestSellers: jest.fn(async () => [find(7)]),
    renameProduct: async (id, name) => names.set(id, name) && find(id),
  }
})

const run = (heading, globals) => runExample('docs/cache.md', heading, { ...shop, ...globals })

test('Caching a query', async () => {
  await run('Caching a query')
  const get = (id) => request(shop.app).get(`/products/${id}`)
  for (const { body } of await times(5, () => get(7))) expect(body).toEqual({ id: 7, name: 'Light' })
  expect([(await get(9)).status, (await get(9)).status]).toEqual([404, 404])
  expect(shop.findProduct.mock.calls).toEqual([['7'], ['9']])
})

test('Invalidating after a change', async () => {
  const entries = { 'product:7': [], list: ['products'], other: [] }
  for (const [key, tags] of Object.entries(entries)) await cache.set(key, key, { tags })
  const left = []
  const observed = (method) => async (argument) => {
    await cache[method](argument)
    left.push((await Promise.all(Object.keys(entries).map((key) => cache.get(key)))).filter(Boolean))
  }
  const methods = ['invalidate', 'invalidateTags', 'clear'].map((method) => [method, observed(method)])
  await run('Invalidating after a change', { cache: Object.fromEntries(methods) })
  expect(left).toEqual([['list', 'other'], ['other'], []])
})

test('Taking tags from the value', async () => {
  const { bestSellers } = await run('Taking tags from the value')
  await cache.invalidateTags(['product:1'])
  expect(await cache.get('best-sellers')).toEqual(bestSellers)
  await cache.invalidateTags(['product:7'])
  expect(await cache.get('best-sellers')).toBeUndefined()
})

test('Write-through', async () => {
  const { product } = await run('Write-through')
  expect([product, await cache.get('product:7')]).toEqual(Array(2).fill({ id: 7, name: 'Lamp' }))
  await expect(run('Write-through', { renameProduct: () => ({ save() {} }) })).rejects.toThrow(/^The write was made/)
  expect(await cache.get('product:7')).toBeUndefined()
})

test('Reading and storing without a loader', async () => {
  expect((await run('Reading and storing without a loader')).motd).toBe('Welcome')
  await cache.invalidateTags(['site'])
  expect(await cache.get('motd')).toBeUndefined()
})

test('Many keys at once', async () => {
  await cache.set('product:2', 'cached', { tags: ['products'] })
  for (const _ of [1, 2])
    expect((await run('Many keys at once')).products).toEqual([{ id: 1, name: 'Desk' }, 'cached', undefined])
  expect(shop.findProducts.mock.calls).toEqual([[[1, 3]]])
})

test('Caching a function', async () => {
  const { getProduct, product } = await run('Caching a function')
  for (const id of [7, 7, '7']) expect(await getProduct(id)).toEqual(product)
  expect(shop.findProduct.mock.calls).toEqual([[7], [7], ['7']])
})

test('Caching a token until it expires', async () => {
  let count = 0
  const fetchToken = async () => ({ token: `token ${++count}`, expires_in: 3600 })
  const get = async () => (await run('Caching a token until it expires', { fetchToken })).access.token
  expect(await get()).toBe('token 1')
  await age(world, 1_800_000)
  expect(await get()).toBe('token 1')
  await age(world, 1_800_000)
  expect(await get()).toBe('token 2')
})

test('Caching class instances', async () => {
  const [miss, hit] = [await run('Caching class instances'), await run('Caching class instances')]
  for (const { product } of [miss, hit]) expect([product.name, product.url]).toEqual(['Light', '/products/7'])
  expect(shop.findProduct).toHaveBeenCalledTimes(1)
  expect((await run('Caching class instances', { id: 9 })).product).toBeNull()
  await expect(cache.getOrLoad('instance', () => hit.product)).rejects.toThrow('an instance of Product')
})

test('Serving an old value during a reload', async () => {
  const get = async (findBestSellers) =>
    (await run('Serving an old value during a reload', { findBestSellers })).bestSellers
  const fail = () => Promise.reject(new Error('down'))
  await get(() => 'old')
  await age(world, 120_000)
  expect(await get(() => 'new')).toBe('old')
  await until(async () => (await cache.get('best-sellers')) === 'new')
  await age(world, 1_800_000)
  expect(await get(fail)).toBe('new')
  await cache.invalidate('best-sellers')
  await expect(get(fail)).rejects.toThrow('down')
})

test('Refreshing on a schedule', async () => {
  const { job } = await run('Refreshing on a schedule')
  await until(() => cache.get('best-sellers'))
  expect((await request(shop.app).get('/best-sellers')).body).toEqual([{ id: 7, name: 'Light' }])
  await job.stop()
  expect(shop.findBestSellers).toHaveBeenCalledTimes(1)
})

test('The local tier', async () => {
  const { cache: local } = await run('The local tier')
  await cache.set('k', 1)
  await until(async () => !(await countCommands(world.redis, () => local.get('k'))).mget)
  expect(await local.get('k')).toBe(1)
  await cache.invalidate('k')
  await until(async () => (await local.get('k')) === undefined)
})
