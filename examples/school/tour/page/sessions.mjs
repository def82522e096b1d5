import { byId, call, element, onUse, show } from './helpers.mjs'

let link

async function onPhone(path) {
  const { body } = await call('/tour/phone', { path, cookie: sessionStorage.phoneCookie })
  sessionStorage.phoneCookie = body.cookie
  return body
}

function describe({ status, body }) {
  if (status === 200) return `Signed in as ${body.email}`
  return status === 401 ? 'Signed out' : `No answer (${status})`
}

export async function showSessions() {
  const [browser, phone] = await Promise.all([call('/me'), onPhone('/me')])
  show('browser', describe(browser))
  show('phone', describe(phone))
  const items = (browser.body.devices ?? phone.body.devices ?? []).map(({ userAgent, ip, createdAt }) => {
    const kind = /Mobile/.test(userAgent) ? 'Phone' : 'Browser'
    return element('li', `${kind} at ${ip}, since ${new Date(createdAt).toLocaleTimeString()}`)
  })
  byId('devices').replaceChildren(...items)
  byId('logout').hidden = browser.status !== 200
}

async function openLink(open) {
  await open(link)
  byId('sign-in').querySelector('button').focus()
  byId('link-actions').hidden = true
  show('link-note', 'That link is used. Each device needs its own.')
  await showSessions()
}

onUse('sign-in', async () => {
  const { status, body } = await call('/magic-link', { email: byId('email').value })
  link = body.link
  show('link-note', link ? `Shown, not mailed: ${link}` : (body.error ?? `Refused with ${status}.`))
  byId('link-actions').hidden = !link
})
onUse('open-here', () => openLink(call))
onUse('open-on-phone', () => openLink(onPhone))
onUse('logout', async () => {
  await call('/logout-everywhere', {})
  byId('email').focus()
  await showSessions()
})
