const { parseAnswer } = require('../../build/benchmark/connection')

test.each([
  ['a length', 'Content-Length: 7', 'a\r\n\r\nbc', 'a\r\n\r\nbc'],
  ['no body', 'content-length: 0', '', ''],
  ['chunks', 'Transfer-Encoding: chunked', '5\r\n0\r\n\r\n\r\nb\r\nhello world\r\n0\r\n\r\n', '0\r\n\r\nhello world'],
])('a response with %s is whole at its last byte and no sooner', (_name, field, rest, body) => {
  const head = `HTTP/1.1 200 OK\r\n${field}`
  const bytes = Buffer.from(`${head}\r\n\r\n${rest}`)
  for (let length = 0; length < bytes.length; length++) expect(parseAnswer(bytes.subarray(0, length))).toBeUndefined()
  expect(parseAnswer(bytes)).toEqual({ head, body: Buffer.from(body) })
})
