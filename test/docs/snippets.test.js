const { spawnSync } = require('node:child_process')
const fs = require('node:fs')
const path = require('node:path')
const { checkout, pages, read } = require('./manual')

test('every TypeScript snippet in the manual type-checks', () => {
  // Inside the checkout, so that a snippet can import the package by its name.
  const folder = path.join(checkout, 'build', 'snippets')
  fs.rmSync(folder, { recursive: true, force: true })
  fs.mkdirSync(folder, { recursive: true })
  for (const page of pages) {
    const text = read(page)
    for (const { 1: code, index } of text.matchAll(/^```ts\n(.*?)^```/gms)) {
      const line = text.slice(0, index).split('\n').length
      fs.writeFileSync(path.join(folder, `${path.basename(page, '.md')}-line-${line}.mts`), code)
    }
  }
  const config = {
    extends: '../../tsconfig.json',
    compilerOptions: { noEmit: true, declaration: false, rootDir: '.', noUncheckedIndexedAccess: false },
    include: ['.', '../../test/docs/ambient.d.ts'],
  }
  fs.writeFileSync(path.join(folder, 'tsconfig.json'), JSON.stringify(config))

  const tsc = spawnSync(path.join(checkout, 'node_modules/.bin/tsc'), ['-p', folder], { encoding: 'utf8' })
  expect(fs.readdirSync(folder).length).toBeGreaterThan(1)
  expect(tsc.stdout + tsc.stderr).toBe('')
})
