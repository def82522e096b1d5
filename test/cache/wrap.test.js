const { spawnSync } = require('node:child_process')
const fs = require('node:fs')
const path = require('node:path')
const { slowLoader, startCluster, startTestRedis, times, useCaches } = require('../support')

describe.each([
  ['one server', startTestRedis],
  ['Cluster', startCluster],
])('on %s', (_, start) => {
  const world = useCaches(start)

  test('a call is cached until its arguments or its tag are invalidated', async () => {
    let runs = 0
    const options = { ttl: (_user, _id, ttl) => ttl, tags: (user, id) => [`${user.kind}:${id}`] }
    const [find, findElsewhere] = await times(2, async () =>
      (await world.open({ local: true })).wrap('user', (id) => ({ kind: 'user', id, run: ++runs }), options),
    )
    const runsOf = async () => [(await find(7, '1m')).run, (await findElsewhere(8, '1m')).run]
    expect([await runsOf(), await runsOf()]).toEqual(Array(2).fill([1, 2]))
    await findElsewhere.invalidate(7, '1m')
    expect(await runsOf()).toEqual([3, 2])
    await (await world.open()).invalidateTags(['user:8'])
    expect(await runsOf()).toEqual([3, 4])
  })

  test('invalidate beats a call in flight', async () => {
    const cache = await world.open()
    const slow = slowLoader('old')
    const first = cache.wrap('f', slow)(1)
    await slow.reached
    const find = cache.wrap('f', () => 'new')
    await find.invalidate(1)
    slow.open()
    expect([await first, await find(1)]).toEqual(['old', 'new'])
  })
})

describe('keys', () => {
  const world = useCaches()
  let cache
  let count
  beforeEach(async () => {
    cache = await world.open()
    let runs = 0
    count = (name = 'f') => cache.wrap(name, () => ++runs)
  })

  test('arguments that differ never share an entry', async () => {
    const singles = [7, '7', 7n, '7n', [7], null, 'null', undefined, Number.NaN, true, 'true', '', [], {}, [[]], 'a,b']
    singles.push('a","b', ['a', 'b'], { a: 'b' }, [['a', 'b']], new Map([['a', 'b']]), new Set(['a', 'b']), /a/, /a/g)
    singles.push(
      new Date(7),
      new Date(7).toJSON(),
      new URL('http://a/'),
      'http://a/',
      Buffer.from('7'),
      '\ud800',
      '\ud801',
    )
    const lists = [[], ['a', 'b'], ['b', 'a'], [{ a: undefined }], ...singles.map((arg) => [arg])]
    expect(new Set(await times(lists.length, (n) => count()(...lists[n]))).size).toBe(lists.length)
  })

  test.each([
    [{ a: 1, b: { c: [2] } }, Object.assign(Object.create(null), { b: { c: [2] }, a: 1 })],
    [new Set([1, 2]), new Set([2, 1])],
    [new Date(5), new Date(5)],
    [new URL('http://a/'), new URL('http://a')],
  ])('%o shares an entry with what equals it by value', async (first, second) => {
    expect([await count()(first), await count()(second)]).toEqual([1, 1])
  })

  test('names stay apart from each other and from plain keys', async () => {
    expect([await count('f')(1), await count('f(1)')(), await count('f"(1')(), await count('g')(1)]).toEqual([
      1, 2, 3, 4,
    ])
    for (const key of ['f', 'f(1)', '"f"(1)', 'call "f"(1)']) expect(await cache.get(key)).toBeUndefined()
  })

  const ID = '9b2f6c1e-0d5a-4c3b-8e7f-1a2b3c4d5e6f'
  test.each([
    [[7], [['7'], [7n], ['007'], [7, undefined], [7, { full: true }], [7, 0, [7, 8]]], [[8], ['77'], [[7]]]],
    [[ID], [[ID.toUpperCase()], [{ toJSON: () => ID, __proto__: { constructor: Object } }]], [['a']]],
    [[{ id: 7 }], [[{ id: '7', page: undefined }]], [[{ id: 7, page: 2 }]]],
    [
      [7, 'en'],
      [['7', 'en']],
      [
        [7, 'de'],
        [8, 'en'],
      ],
    ],
    [[], [[], [1]], []],
  ])('invalidate(...%o) reaches the entries that mean the same, and no others', async (args, reached, left) => {
    const find = count()
    const lists = [...reached, ...left]
    const before = await times(lists.length, (n) => find(...lists[n]))
    await find.invalidate(...args)
    const after = await times(lists.length, (n) => find(...lists[n]))
    expect(after.map((run, n) => run !== before[n])).toEqual(lists.map((list) => reached.includes(list)))
  })

  test('invalidate reaches a call that left out a parameter with a default', async () => {
    let runs = 0
    const find = cache.wrap('f', (_id, _language = 'en') => ++runs)
    await find(7)
    await find.invalidate(7, 'en')
    expect(await find(7)).toBe(2)
  })

  class Secret {
    #id = 1
    get id() {
      return this.#id
    }
  }
  const circular = []
  circular.push(circular)

  test.each([
    [() => {}, /a function/],
    [{ [Symbol('or')]: 1 }, /a symbol/],
    [new Secret(), /an instance of Secret/],
    [circular, /circular/],
  ])('an argument that cannot be compared is refused: %#', async (arg, message) => {
    await expect(count()(arg, 1)).rejects.toThrow(message)
  })

  test('an argument that changes before the function runs is not stored under its old key', async () => {
    const page = cache.wrap('page', (query) => query.page)
    const query = { page: 1 }
    const first = page(query)
    query.page = 2
    await expect(first).rejects.toMatchObject({ code: 'ERK_BAD_KEY' })
    expect(await page({ page: 1 })).toBe(1)
  })
})

test("the types follow the function's and the loader's own", () => {
  const checkout = path.join(__dirname, '..', '..')
  const folder = path.join(checkout, 'build', 'cache-types')
  fs.mkdirSync(folder, { recursive: true })
  fs.writeFileSync(
    path.join(folder, 'app.ts'),
    `import type { Cache, Cached } from 'express-redis-kit'
    declare const cache: Cache
    type User = { id: number; ttl: number }
    declare function load(id: number, full?: boolean): Promise<User | null>
    declare function loadAll(ids: number[]): Promise<Map<number, User>>
    const find = cache.wrap('user', load, { ttl: (user) => user.ttl, tags: (user, id) => [id.toFixed(), user?.id ?? 0] })
    const inline = cache.wrap('n', (text: string) => text.length, { tags: (length, text) => [length, text.trim()] })
    export async function main() {
      const user: User | null = await find(7, true)
      const length: number = await inline('a')
      await find.invalidate(7)
      // @ts-expect-error
      await find('7')
      // @ts-expect-error
      await find.invalidate()
      const users: (User | undefined)[] = await cache.getOrLoadMany([1, 2], (ids) => loadAll(ids), {
        ttl: (user) => user.ttl,
        tags: (user, id) => [id.toFixed(), user?.id ?? 0],
      })
      const names: (string | undefined)[] = await cache.getOrLoadMany(['a'], async (keys) => new Map(keys.map((key) => [key, key.trim()])))
      // @ts-expect-error
      await cache.getOrLoadMany(['a'], (keys) => keys)
      type Json = string | number | null | Json[] | { [name: string]: Json }
      interface Row { at: Date; link: URL; tags: Set<URL>; pair: [number, URL]; data: Json; parent?: Row; any: any }
      const row: Cached<Row> = await cache.getOrLoad('r', () => ({}) as Row)
      const parts: [Date, string, Set<string>, [number, string], Json, string | undefined, number] = [row.at, row.link, row.tags, row.pair, row.data, row.parent?.link, row.any]
      const token = await cache.getOrLoad('t', async () => ({ seconds: 1 }), { ttl: (token) => token.seconds * 1000 })
      await cache.set('k', token, { tags: ({ seconds }) => [seconds] })
      return [parts, user, length, users, names, (await cache.get<User>('k'))?.id]
    }`,
  )
  const flags = '--ignoreConfig --noEmit --strict --skipLibCheck --module node20 --types node app.ts'.split(' ')
  const { stdout, status } = spawnSync(path.join(checkout, 'node_modules/.bin/tsc'), flags, { cwd: folder })
  expect([stdout.toString(), status]).toEqual(['', 0])
})
