const { randomUUID } = require('node:crypto')
const request = require('supertest')
const { leaderboard, uniqueCounter, writeBehind } = require('express-redis-kit')
const { listen, until } = require('../support')
const { ALGORITHMS, kitApp, LIMIT } = require('../support/kit-app')

/** Two instances of the app, each on a client from `connect`. `refusals` has their errors about tracking, with `lacksTracking`. */
async function twoInstances(connect, sessionOptions, { lacksTracking, ...options } = {}) {
  const [errors, refusals] = [[], []]
  const onError = (error) => (lacksTracking && error.code === 'ERK_TRACKING_REFUSED' ? refusals : errors).push(error)
  const start = async () => {
    const common = { redis: await connect(), timeout: 3000, onError, ...options }
    return { common, url: await listen(kitApp(common, sessionOptions)) }
  }
  const [first, second] = await Promise.all([start(), start()])
  return { a: first.url, b: second.url, common: first.common, errors, refusals }
}

async function signIn(url, user) {
  const { headers } = await request(url).post(`/sign-in/${user}`).expect(200)
  return headers['set-cookie'][0].split(';')[0]
}

const whoIs = (url, cookie) => request(url).get('/me').set('Cookie', cookie)

/** Uses each part across two instances, and expects no failure at all. */
async function expectEveryPartToWork({ a, b, common, errors }) {
  errors.length = 0
  const id = randomUUID()

  const [phone, laptop] = [await signIn(a, id), await signIn(a, id)]
  await request(b).post('/note').set('Cookie', phone).expect(200, { user: id })
  await request(b).post('/logout').set('Cookie', phone).expect(200)
  await whoIs(a, phone).expect(200, {})
  await whoIs(a, laptop).expect(200, { user: id })
  await request(b).post(`/logout-all/${id}`).expect(200)
  await whoIs(a, laptop).expect(200, {})

  for (const name of [...ALGORITHMS, 'stacked', 'spread']) {
    const burst = Array.from({ length: LIMIT + 4 }, (_, index) =>
      request([a, b][index % 2]).get(`/limit/${name}/${id}`),
    )
    const statuses = (await Promise.all(burst)).map(({ status }) => status).sort()
    expect(statuses).toEqual([...Array(LIMIT).fill(200), ...Array(4).fill(429)])
  }

  for (const kind of ['value', 'late', 'local', 'page']) {
    const loadAt = async (url) =>
      (await request(url).get(`/cached/${kind}/${id}`).set('Host', 'app').expect(200)).body.load
    for (const means of ['key', 'tag', 'clear']) {
      const loads = await Promise.all([a, b, a, b].map(loadAt))
      expect(new Set(loads).size).toBe(1)
      await request(b).post(`/invalidate/${kind}/${id}/by/${means}`).expect(200)
      // The local tier hears of it one message later.
      if (kind === 'local') await until(async () => (await loadAt(a)) !== loads[0])
      expect(await loadAt(a)).not.toBe(loads[0])
    }
  }

  const flushed = []
  const views = writeBehind({ ...common, name: id, every: '1h', flush: ({ counts }) => void flushed.push(...counts) })
  await views.add('a', 2)
  await views.stop()
  expect(flushed).toEqual([['a', 2]])
  const board = leaderboard({ ...common, name: id, ttl: '1h' })
  await board.add('a', 3)
  expect([await board.top(1), await board.rank('b')]).toEqual([[{ member: 'a', score: 3 }], null])
  const visitors = uniqueCounter({ ...common, name: id, ttl: '1h' })
  await Promise.all([visitors.add('monday', 'a', 'b'), visitors.add('tuesday', 'b', 'c')])
  expect(await visitors.count('monday', 'tuesday')).toBe(3)

  expect(errors).toEqual([])
}

/** Many users at once on two instances, so that each batch holds keys of many shards. It expects no failure at all. */
async function expectPromisesUnderLoad({ a, b, errors }, users = 24) {
  errors.length = 0
  const ids = Array.from({ length: users }, () => randomUUID())
  const forAll = (work) => Promise.all(ids.map(work))
  const get = (url, path, headers) => fetch(url + path, { headers })
  const post = async (url, path) => expect((await fetch(url + path, { method: 'POST' })).status).toBe(200)

  const cookies = await forAll((id) => signIn(a, id))
  const signedIn = () =>
    forAll(async (_, index) => (await (await get(b, '/me', { cookie: cookies[index] })).json()).user)
  expect(await signedIn()).toEqual(ids)
  await forAll((id) => post(a, `/logout-all/${id}`))
  expect(await signedIn()).toEqual(ids.map(() => undefined))

  for (const name of ['sliding-log', 'stacked']) {
    const burst = (id) =>
      [a, b, a, b].map(async (url) => (await get(url, `/limit/${name}/${id}?cost=${LIMIT / 2}`)).status)
    const statuses = await forAll(async (id) => (await Promise.all(burst(id))).sort((x, y) => x - y))
    expect(statuses).toEqual(ids.map(() => [200, 200, 429, 429]))
  }

  for (const [kind, means] of [
    ['value', 'key'],
    ['late', 'tag'],
    ['page', 'tag'],
  ]) {
    const loadAt = async (url, id) =>
      (await request(url).get(`/cached/${kind}/${id}`).set('Host', 'app').expect(200)).body.load
    const loads = await forAll((id) => Promise.all([a, b].map((url) => loadAt(url, id))))
    expect(loads.filter(([first, second]) => first !== second)).toEqual([])
    expect(await forAll((id) => loadAt(b, id))).toEqual(loads.map(([first]) => first))
    await forAll((id) => post(b, `/invalidate/${kind}/${id}/by/${means}`))
    expect((await forAll((id) => loadAt(a, id))).filter((load) => loads.flat().includes(load))).toEqual([])
  }
  expect(errors).toEqual([])
}

module.exports = { expectEveryPartToWork, expectPromisesUnderLoad, signIn, twoInstances, whoIs }
