const fs = require('node:fs')
const path = require('node:path')
const { checkout } = require('../support/checkout')

const read = (file) => fs.readFileSync(path.join(checkout, file), 'utf8')

/** The files under a folder that end in `extension`, as paths from the checkout. */
const filesIn = (folder, extension) =>
  fs
    .readdirSync(path.join(checkout, folder), { recursive: true })
    .filter((name) => name.endsWith(extension))
    .map((name) => path.join(folder, name))

const pages = ['README.md', 'CHANGELOG.md', 'CONTRIBUTING.md', ...filesIn('docs', '.md')]

module.exports = { checkout, filesIn, pages, read }
