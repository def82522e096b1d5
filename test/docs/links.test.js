const fs = require('node:fs')
const path = require('node:path')
const manifest = require('../../package.json')
const { checkout, pages, read } = require('./manual')

/** npm packs these three files whatever `files` says. */
const shipped = [...manifest.files, 'README.md', 'LICENSE', 'package.json']

const exists = (file) => fs.existsSync(path.join(checkout, file))
const isShipped = (file) => shipped.some((entry) => `${file}/`.startsWith(`${entry}/`))
const proseOf = (page) => read(page).replace(/^```.*?^```/gms, '')

/** The anchors that GitHub gives a page's headings. */
function anchorsOf(page) {
  const headings = proseOf(page).match(/(?<=^#+ ).*/gm) ?? []
  return headings.map((heading) =>
    heading
      .toLowerCase()
      .replace(/[^\p{L}\d _-]/gu, '')
      .replaceAll(' ', '-'),
  )
}

function resolves(page, link) {
  const [file, anchor] = link.split('#')
  const target = file ? path.join(path.dirname(page), file) : page
  return exists(target) && isShipped(target) && (!anchor || anchorsOf(target).includes(anchor))
}

test.each(pages)('every relative link and anchor in %s resolves within the npm package', (page) => {
  const links = proseOf(page).match(/(?<=\]\(|(?:src|href)=")[^)"\s]+/g) ?? []
  expect(links.filter((link) => !URL.canParse(link) && !resolves(page, link))).toEqual([])
})

test.each(pages)('every repository path in backticks in %s exists', (page) => {
  const paths = proseOf(page).match(/(?<=`)(\.ci|docs|examples|lib|scripts|test)\/[\w./-]*(?=`)/g) ?? []
  expect(paths.filter((file) => !exists(file))).toEqual([])
})
