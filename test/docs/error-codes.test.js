const { filesIn, pages, read } = require('./manual')

const codesIn = (files) => [...new Set(files.flatMap((file) => read(file).match(/ERK_[A-Z_]+/g) ?? []))].sort()
const codes = codesIn(filesIn('lib', '.ts'))

test('the page of errors has one row for each code in lib/, and no other', () => {
  const rows = read('docs/errors.md').match(/(?<=^\| `)ERK_\w+/gm)
  expect(rows.sort()).toEqual(codes)
})

test('no page but the changelog names a code that lib/ lacks', () => {
  expect(codesIn(pages.filter((page) => page !== 'CHANGELOG.md'))).toEqual(codes)
})
