import { byId, call, element, failureOf, keepShowing, onUse, plural, show } from './helpers.mjs'

async function onPhone(path) {
  const answer = await call('/tour/phone', { path, cookie: sessionStorage.phoneCookie })
  if (answer.body.cookie) sessionStorage.phoneCookie = answer.body.cookie
  return answer
}

/** Each also gets an `account`: what `/me` last said, while it is signed in. */
const browser = { id: 'browser', name: 'This browser', open: call }
const phone = { id: 'phone', name: 'The phone', open: onPhone }
const devices = [browser, phone]

/** "Log out everywhere" is sent from this device, and the sessions that are listed are its account's. */
const shownDevice = () => devices.find(({ account }) => account)
export const shownAccount = () => shownDevice()?.account

/** Only a 401 means that a device is signed out. After any other failure its state is unknown. */
const readDevice = (device) =>
  device.open('/me').then(
    ({ body }) => ({ device, account: body }),
    (error) => (error.status === 401 ? { device } : { device, error }),
  )

function drawDevice({ device, account, error }) {
  if (error) return show(device.id, `Unknown (${error.status ?? 'no answer'})`)
  device.account = account
  show(device.id, account ? `Signed in as ${account.email}` : 'Signed out')
  byId(`${device.id}-logout`).hidden = !account
}

function drawAccount(account) {
  byId('account').hidden = !account
  show('account-name', account ? `Sessions of ${account.email}` : 'Sessions')
  const items = (account?.devices ?? []).map(({ userAgent, ip, createdAt }) => {
    const kind = /Mobile/.test(userAgent) ? 'Phone' : 'Browser'
    return element('li', `${kind} at ${ip}, since ${new Date(createdAt).toLocaleTimeString()}`)
  })
  byId('devices').replaceChildren(...items)
}

const refreshSessions = keepShowing({
  read: () => Promise.all(devices.map(readDevice)),
  draw(states) {
    for (const state of states) drawDevice(state)
    drawAccount(shownAccount())
    const failed = states.find(({ error }) => error)
    if (failed) throw failed.error
  },
  errorId: 'sessions-error',
  failure: 'Could not check who is signed in.',
})

/** The news comes after the devices are drawn, and replaces earlier news, so that the card never contradicts itself. */
async function announce(id, text) {
  await refreshSessions()
  for (const note of ['link-note', 'logout-result']) show(note, '')
  show(id, text, 'good')
}

/** A sign-in link is kept, over a reload too, until the school has used it or called it expired. */
const keptLink = () => JSON.parse(sessionStorage.link ?? 'null')

function keepLink(kept) {
  sessionStorage.link = JSON.stringify(kept)
  show('link-path', kept ? `The link for ${kept.email}, shown here and not mailed: ${kept.link}` : '')
  if (!kept && byId('link-actions').contains(document.activeElement)) byId('sign-in').querySelector('button').focus()
  byId('link-actions').hidden = !kept
}

async function openLink(device) {
  const { email, link } = keptLink()
  const forget = () => keptLink()?.link === link && keepLink(null)
  await device.open(link).catch((error) => {
    if (error.status === 410) forget()
    else error.message += ' You can open the same link again.'
    throw error
  })
  forget()
  await announce('link-note', `${device.name} signed in as ${email}.`)
}

function onLogout(id, logOut) {
  // Even a logout that got a 503 may take effect: the kit repeats it when Redis is back.
  const describe = () => 'The logout was not confirmed.'
  onUse(id, 'logout-result', describe, async () => {
    await announce('logout-result', await logOut())
    if (!byId(id).checkVisibility()) byId('email').focus()
  })
}

keepLink(keptLink())
onUse(
  'sign-in',
  'link-note',
  () => 'No new link.',
  async () => keepLink((await call('/magic-link', { email: byId('email').value })).body),
)
onUse('open-here', 'link-note', failureOf('The sign-in'), () => openLink(browser))
onUse('open-on-phone', 'link-note', failureOf('The sign-in'), () => openLink(phone))

for (const device of devices) {
  onLogout(`${device.id}-logout`, async () => {
    await device.open('/logout', {})
    return `${device.name} logged out.`
  })
}
onLogout('logout', async () => {
  const { email, ended } = (await shownDevice().open('/logout-everywhere', {})).body
  return `Ended ${plural(ended, 'session')} of ${email}.`
})
