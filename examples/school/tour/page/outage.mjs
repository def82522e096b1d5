import { call, onUse, show } from './helpers.mjs'

let cut = false

async function setLink(change) {
  cut = (await call('/tour/link', change)).body.cut
  show('link', cut ? 'Restore the link' : 'Cut the link')
}

export async function showPolicies() {
  await setLink({})
  for (const cell of document.querySelectorAll('[data-probe]')) {
    const { status, cacheStatus, milliseconds } = await call(cell.dataset.probe)
    const source = cacheStatus ? (/; ?hit/.test(cacheStatus) ? ' hit' : ' loaded') : ''
    cell.textContent = `${status}${source}, ${milliseconds} ms`
    cell.className = status === 200 ? 'good' : 'bad'
  }
}

onUse('link', async () => {
  await setLink({ cut: !cut })
  await showPolicies()
})
