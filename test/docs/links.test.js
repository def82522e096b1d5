const fs = require('node:fs')
const path = require('node:path')
const { checkout, pages, read } = require('./manual')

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
  return fs.existsSync(path.join(checkout, target)) && (!anchor || anchorsOf(target).includes(anchor))
}

test.each(pages)('every relative link and anchor in %s resolves', (page) => {
  const links = proseOf(page).match(/(?<=\]\(|(?:src|href)=")[^)"\s]+/g) ?? []
  expect(links.filter((link) => !URL.canParse(link) && !resolves(page, link))).toEqual([])
})
