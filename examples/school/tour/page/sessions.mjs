import { byId, call, element, onUse, show } from './helpers.mjs'

/** The sign-in link stays until the school has used it or called it expired. */
let link

function setLink(path) {
  link = path
  show('link-path', link ? `Shown, not mailed: ${link}` : '')
  if (!link) byId('sign-in').querySelector('button').focus()
  byId('link-actions').hidden = !link
}

async function onPhone(path) {
  const answer = await call('/tour/phone', { path, cookie: sessionStorage.phoneCookie })
  if (answer.body.cookie) sessionStorage.phoneCookie = answer.body.cookie
  return answer
}

/** Only a 401 means that a device is signed out. After any other failure its state is unknown. */
async function showDevice(id, open) {
  try {
    const { body } = await open('/me')
    show(id, `Signed in as ${body.email}`)
    return { devices: body.devices }
  } catch (error) {
    const signedOut = error.status === 401
    show(id, signedOut ? 'Signed out' : `Unknown (${error.status ?? 'no answer'})`)
    return signedOut ? {} : { error }
  }
}

export async function showSessions() {
  const [browser, phone] = await Promise.all([showDevice('browser', call), showDevice('phone', onPhone)])
  const items = (browser.devices ?? phone.devices ?? []).map(({ userAgent, ip, createdAt }) => {
    const kind = /Mobile/.test(userAgent) ? 'Phone' : 'Browser'
    return element('li', `${kind} at ${ip}, since ${new Date(createdAt).toLocaleTimeString()}`)
  })
  byId('devices').replaceChildren(...items)
  if (!browser.error) byId('logout').hidden = !browser.devices
  if (browser.error || phone.error) throw browser.error ?? phone.error
}

/** The action has succeeded even if this fails, and the next poll reports the failure. */
const refreshSessions = () => showSessions().catch(() => {})

async function openLink(open) {
  const opened = link
  const forget = () => link === opened && setLink(undefined)
  await open(opened).catch((error) => {
    if (error.status === 410) forget()
    else error.message += ' You can open the same link again.'
    throw error
  })
  forget()
  show('link-note', 'That link is used. Each device needs its own.')
  show('logout-result', '')
  await refreshSessions()
}

onUse('sign-in', 'link-note', 'No new link.', async () => {
  const { body } = await call('/magic-link', { email: byId('email').value })
  setLink(body.link)
})
onUse('open-here', 'link-note', 'The sign-in failed.', () => openLink(call))
onUse('open-on-phone', 'link-note', 'The sign-in failed.', () => openLink(onPhone))
onUse('logout', 'logout-result', 'The logout was not confirmed.', async () => {
  await call('/logout-everywhere', {})
  show('logout-result', 'Every session of this account has ended.', 'good')
  byId('email').focus()
  await refreshSessions()
})
