const {
  boolean,
  delay,
  duration,
  integer,
  oneOf,
  optional,
  parseOptions,
  text,
  wordsOf,
} = require('../../dist/shared/validate')

const readers = {
  wait: optional(duration),
  pause: optional(delay),
  count: optional(integer(0)),
  flag: optional(boolean),
  kind: optional(oneOf('sliding-log', 'token-bucket')),
  list: optional(wordsOf(text)),
}
const read = (options) => parseOptions('part()', options, readers)

test.each([
  ['wait', 1500, 1500],
  ['wait', '1500', 1500],
  ['wait', ' 30 Min\r\n', 1_800_000],
  ['wait', '1.5S', 1500],
  ['count', ' 100 ', 100],
  ['flag', 'FALSE', false],
  ['flag', ' 1', true],
  ['kind', ' Sliding_Log ', 'sliding-log'],
  ['kind', 'tokenBucket', 'token-bucket'],
  ['count', null, undefined],
  ['count', '“100”', 100],
  ['count', '10_000', 10_000],
  ['count', '1.048576e+06', 1_048_576],
  ['wait', '3.6e+06', 3_600_000],
  ['wait', '" 500MS "', 500],
  ['list', '"a, b"\r', ['a', 'b']],
  ['list', '"a","b",', ['a', 'b']],
  ['list', 'a;b\r\nc', ['a', 'b', 'c']],
  ['list', ['"a"', 'b\r'], ['a', 'b']],
  ['list', '""', []],
])('%s: %j is %j', (name, typed, clean) => {
  expect(read({ [name]: typed })[name]).toEqual(clean)
})

test.each([
  ['wait', ''],
  ['wait', 'soon'],
  ['wait', '1,5s'],
  ['wait', '-1s'],
  ['wait', '60.000'],
  ['wait', '1h30m'],
  ['wait', '"3 M"'],
  ['count', '"100'],
  ['count', '100 # a minute'],
  ['wait', 0],
  ['wait', Number.NaN],
  ['wait', Number.POSITIVE_INFINITY],
  ['pause', '30d'],
  ['count', '1,000'],
  ['count', '1.000'],
  ['count', 1.5],
  ['count', 2 ** 53],
  ['flag', 'maybe'],
  ['kind', 'leaky'],
])('%s: %j is refused by name', (name, typed) => {
  expect(() => read({ [name]: typed })).toThrow(`part() option ${name} must be`)
})

test.each(['', '\r', '""'])('%j is named as an empty variable, and gets no default', (blank) => {
  for (const name of ['wait', 'count', 'flag', 'kind']) expect(() => read({ [name]: blank })).toThrow('variable empty')
})

test('an unknown option is refused, with the nearest known one or with all', () => {
  expect(() => read({ cuont: 1 })).toThrow('part() has no option cuont. Did you mean count?')
  expect(() => read({ whatever: 1 })).toThrow('It takes wait, pause, count, flag, kind, list.')
})
