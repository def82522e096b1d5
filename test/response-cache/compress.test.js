const zlib = require('node:zlib')
const compression = require('compression')
const { age, sendFile, times, useSites } = require('../support')

const world = useSites()
const TEXT = 'héllo '.repeat(5000)
const DECODERS = { br: zlib.brotliDecompressSync, gzip: zlib.gunzipSync, undefined: (body) => body }
const decode = ({ headers, body }) => DECODERS[headers['content-encoding']](body).toString()
const sending =
  (headers, text = TEXT) =>
  (_req, res) =>
    res.set({ ETag: '"v"', ...headers }).send(text)
const BR = { 'accept-encoding': 'br' }

describe.each([
  ['alone', []],
  ['behind compression', [compression()]],
])('%s', (_, before) => {
  test.each([
    ['gzip, deflate, br, zstd', 'br'],
    ['GZIP', 'gzip'],
    ['br;q=0.5, gzip', 'gzip'],
    ['br;q=0, *', 'gzip'],
    ['gzip;q=0', undefined],
    ['identity', undefined],
    ['', undefined],
  ])('Accept-Encoding: %s gets %s, on a miss and on a hit', async (accepted, encoding) => {
    const site = await world.site(sending(), { compress: true, before })
    for (const _ of ['miss', 'hit']) {
      const answer = await site.get('/', { 'accept-encoding': accepted })
      const { vary, etag, 'content-encoding': sent, 'content-length': length } = answer.headers
      expect([decode(answer), sent, vary, etag]).toEqual([
        TEXT,
        encoding,
        'Accept-Encoding',
        encoding ? 'W/"v"' : '"v"',
      ])
      expect(Number(length)).toBe(answer.body.length)
    }
    expect([await site.text(), site.runs]).toEqual([TEXT, 1])
  })
})

test('each coding is made once, also across a 304 from the handler', async () => {
  const site = await world.site(sending(), { compress: true })
  const transform = jest.spyOn(Object.getPrototypeOf(zlib.BrotliCompress.prototype), 'end')
  const getAll = () => times(20, async (n) => decode(await site.get('/', n % 2 ? BR : { 'accept-encoding': 'gzip' })))
  expect(new Set(await getAll())).toEqual(new Set([TEXT]))
  await age(world, 61_000)
  expect(new Set(await getAll())).toEqual(new Set([TEXT]))
  expect([transform.mock.calls.length, site.runs]).toEqual([1, 2])
  transform.mockRestore()
})

test('a 304 and a HEAD have the headers of the compressed page', async () => {
  const site = await world.site(sending(), { compress: true })
  const { headers } = await site.get('/', BR)
  const { etag, vary } = headers
  expect(await site.get('/', { ...BR, 'if-none-match': etag })).toMatchObject({ status: 304, headers: { etag, vary } })
  const head = await site.get('/', BR, 'HEAD')
  expect(head).toMatchObject({
    text: '',
    headers: { etag, 'content-encoding': 'br', 'content-length': headers['content-length'] },
  })
})

test('compression in front leaves a range as it is', async () => {
  const site = await world.site(sending(), { before: [compression()] })
  await site.get()
  const { status, headers, body } = await site.get('/', { ...BR, range: 'bytes=0-1999' })
  expect([status, headers['content-encoding'], body.length]).toEqual([206, undefined, 2000])
})

test("a range counts the page's own bytes, and cannot resume a compressed one", async () => {
  const site = await world.site(sending(), { compress: true })
  const { etag } = (await site.get('/', BR)).headers
  const part = await site.get('/', { ...BR, range: 'bytes=0-2' })
  expect([part.status, part.text, part.headers['content-encoding']]).toEqual([206, 'hé', undefined])
  expect((await site.get('/', { ...BR, range: 'bytes=3-', 'if-range': etag })).status).toBe(200)
})

test.each([
  ['no-transform', sending({ 'Cache-Control': 'no-transform' }), {}],
  ["a request's no-transform", sending(), { 'cache-control': 'no-transform' }],
  ['an image', sending({ 'Content-Type': 'image/png' }), {}],
  ['a small page', sending({}, 'small'), {}],
  ['a page that is encoded already', sending({ 'Content-Encoding': 'other' }), {}],
])('%s is left as it is', async (_, handler, request) => {
  const site = await world.site(handler, { compress: true })
  for (const _ of ['miss', 'hit'])
    expect((await site.get('/', { ...BR, ...request })).headers['content-encoding']).not.toBe('br')
})

test('a stream is compressed from its first hit on', async () => {
  const site = await world.site((_req, res) => sendFile(res, __filename), { compress: true })
  const [miss, hit] = [await site.get('/', BR), await site.get('/', BR)]
  expect([miss.headers.vary, hit.headers['content-encoding'], hit.headers['accept-ranges']]).toEqual([
    'Accept-Encoding',
    'br',
    undefined,
  ])
  expect(decode(hit)).toBe(decode(miss))
})
