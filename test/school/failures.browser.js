const { gate, until } = require('../support')
const { launchBrowser } = require('./browser')
const { startSchool } = require('./serve')

/** How a request fails, and the reason that the page must give. */
const FAILURES = [
  ['429', { status: 429, headers: { 'retry-after': '30' }, json: { error: 'Slow down.' } }, /Slow down.*in 30 seconds/],
  ['500', { status: 500, contentType: 'text/html', body: '<h1>Oops</h1>' }, /answered 500/],
  ['503', { status: 503, json: { error: 'Redis was unavailable.' } }, /Redis was unavailable/],
  ['no network', undefined, /did not answer/],
]

let url
let sql
let browser
let context
let page
let pageErrors
let visitors = 0

beforeAll(async () => {
  const school = await startSchool()
  sql = school.sql
  url = await school.instance()
  browser = await launchBrowser()
})
beforeEach(async () => {
  // Each test is another visitor, with limits of its own.
  context = await browser.newContext({ extraHTTPHeaders: { 'x-forwarded-for': `198.51.100.${++visitors}` } })
  pageErrors = []
  context.on('weberror', (failure) => pageErrors.push(failure.error().message))
  page = await openTab()
  await page.getByLabel('Email').fill(`visitor${visitors}@example.com`)
  await sees('#browser', /Signed out/)
})
afterEach(async () => {
  await context.close()
  expect(pageErrors).toEqual([])
})

const sees = (selector, text) => page.locator(selector).filter({ hasText: text }).first().waitFor()
const isEmpty = (selector) => page.locator(`${selector}:empty`).waitFor({ state: 'attached' })
const idle = () => page.locator('[aria-busy="true"]').waitFor({ state: 'detached' })

async function openTab() {
  const tab = await context.newPage()
  await tab.goto(url)
  return tab
}

async function press(name) {
  await page.getByRole('button', { name }).press('Enter')
  await idle()
}

/** Makes the requests to `path` fail, until the function that it resolves with is called. */
async function fail(path, answer) {
  const matches = ({ pathname }) => path.test(pathname)
  await context.route(matches, (route) => (answer ? route.fulfill(answer) : route.abort()))
  return () => context.unroute(matches)
}

/** Lets the school answer the next request to `path`, and keeps that answer from the page until the gate opens. */
async function holdAnswer(path) {
  const { pass, ...held } = gate()
  const handle = async (route) => {
    const response = await route.fetch()
    await pass()
    await route.fulfill({ response })
  }
  await page.route(url + path, handle, { times: 1 })
  await held.reached
  return held
}

/** Records each text that `selector` gets from now on. */
async function watch(selector) {
  const texts = await page.locator(selector).evaluateHandle((node) => {
    const seen = []
    new MutationObserver(() => seen.push(node.textContent)).observe(node, { childList: true })
    return seen
  })
  return () => texts.jsonValue()
}

const secondsOf = async (lesson) =>
  Number(
    (await sql.query('SELECT seconds FROM school.study_time WHERE lesson_id = $1', [lesson])).rows[0]?.seconds ?? 0,
  )

/** Only a refusal is a failure. After a 500 or no answer, the action may have taken effect. */
const outcomeOf = (subject) => (name) =>
  new RegExp(`^${subject} ${name === '429' || name === '503' ? 'failed' : 'was not confirmed'}`)

/** Presses the button under each failure, and expects `result` to give `text` and the reason, in red. */
async function failsVisibly({ button, path, result, text }) {
  for (const [name, answer, reason] of FAILURES) {
    const repair = await fail(path, answer)
    await press(button)
    await sees(`${result}.bad`, reason)
    expect(await page.locator(result).textContent()).toMatch(typeof text === 'function' ? text(name) : text)
    await repair()
  }
}

async function signIn() {
  await press('Get a sign-in link')
  await press('Open it here')
  await sees('#browser', /Signed in/)
}

describe('under 429, 500, 503 and no network', () => {
  test('asking for a link fails, and the earlier link stays', async () => {
    const button = 'Get a sign-in link'
    await press(button)
    await failsVisibly({ button, path: /^\/magic-link$/, result: '#link-note', text: /^No new link/ })
    await press('Open it here')
    await sees('#browser', /Signed in/)
  })

  test.each([
    ['Open it here', /^\/magic-link\//, '#browser'],
    ['Open it on the phone', /^\/tour\/phone$/, '#phone'],
  ])('"%s" fails, and the same link works afterwards', async (button, path, device) => {
    await press('Get a sign-in link')
    await failsVisibly({ button, path, result: '#link-note', text: outcomeOf('The sign-in') })
    await sees('#link-note', /same link again/)
    await press(button)
    await sees(device, /Signed in/)
    await sees('#link-note.good', /signed in as visitor\d+@example.com/)
  })

  test('a logout fails, and the visitor is still signed in', async () => {
    await signIn()
    const button = 'Log out everywhere'
    await failsVisibly({ button, path: /^\/logout/, result: '#logout-result', text: /^The logout was not confirmed/ })
    await sees('#browser', /Signed in/)
    await press(button)
    await sees('#logout-result.good', /^Ended 1 session of/)
    await sees('#browser', /Signed out/)
  })

  test('a burst stops, and draws no failure as a denial', async () => {
    const path = /^\/tour\/(fixed|sliding|token)-/
    await failsVisibly({ button: 'Send a burst', path, result: '#burst-result', text: /^The burst stopped/ })
    expect(await page.locator('.dot').count()).toBe(0)
  })

  test('an UPDATE that failed is told from one that the page could not show', async () => {
    const [button, result] = ['Run the UPDATE', '#edit-result']
    await failsVisibly({ button, path: /^\/tour\/title$/, result, text: outcomeOf('The UPDATE') })
    await failsVisibly({ button, path: /^\/lessons\/1$/, result, text: /^Committed, but/ })
    await press(button)
    await sees('#edit-result.good', /after the commit/)
  })

  test('the crowd fails', async () => {
    const button = 'Send 200 requests'
    await failsVisibly({
      button,
      path: /^\/tour\/stampede$/,
      result: '#stampede-result',
      text: outcomeOf('Sending the crowd'),
    })
    await press(button)
    await sees('#stampede-result.good', /^200 answers/)
  })

  test('the switch fails, and keeps its label', async () => {
    const button = 'Cut the link'
    await failsVisibly({ button, path: /^\/tour\/link$/, result: '#link-result', text: outcomeOf('The switch') })
    expect(await page.locator('#link').textContent()).toBe(button)
  })

  test('study time is sent again only where it cannot have counted', async () => {
    await page.getByLabel('Lesson').selectOption('7')
    for (const [name, answer, reason] of FAILURES) {
      const repair = await fail(/^\/study$/, answer)
      await press('Study 5 minutes')
      await sees('#study-result.bad', reason)
      const sendsAgain = name === '429' || name === '503'
      await sees('#study-result', sendsAgain ? /^5 minutes are not counted yet/ : /^5 minutes were not confirmed/)
      await repair()
      if (sendsAgain) await sees('#study-result.good', /^5 minutes counted/)
    }
    await sees('#top-ten', /Stampedes\s*10/)
  })
})

test.each(FAILURES)('a page that loads under %s says so, and recovers by itself', async (_name, answer, reason) => {
  const notes = ['figures', 'sessions', 'lesson', 'policies', 'catalogue', 'recent', 'top-ten'].map(
    (name) => `#${name}-error`,
  )
  await signIn()
  const repair = await fail(/^\/(tour|me|health|lessons|recent|top-ten)(\/|$)/, answer)
  await page.reload()
  for (const note of notes) await sees(`${note}.bad`, reason)
  for (const device of ['#browser', '#phone']) await sees(device, /^Unknown/)
  expect(await page.locator('[data-probe].bad').count()).toBe(6)

  await repair()
  for (const note of notes) await isEmpty(note)
  await sees('#browser', /Signed in/)
  await sees('#lesson', /Strings/)
  expect(await page.locator('#lessons option').count()).toBe(12)
})

test('a crowd that is refused is not shown as a success', async () => {
  await fail(/^\/tour\/stampede$/, { json: { invalidated: true, answered: 0, failures: { 429: 200 }, queries: 0 } })
  await press('Send 200 requests')
  await sees('#stampede-result.bad', /^0 answers.*200 failed \(429\)/)
})

test('the chart draws a late decision where it happened', async () => {
  let requests = 0
  await page.route(/\/tour\/(fixed|sliding|token)-/, (route) =>
    route.fulfill({ json: { passed: true, time: ++requests <= 4 ? 1000 : 7000 } }),
  )
  await page.getByRole('button', { name: 'Send a burst' }).click()
  await sees('#axis-end', /^6 s$/)
  expect(
    await page
      .locator('.dot')
      .last()
      .evaluate((dot) => dot.style.left),
  ).toBe('100%')
})

test('the 11th link names the limit and the wait', async () => {
  const data = { email: await page.getByLabel('Email').inputValue() }
  for (let index = 0; index < 10; index++) await page.request.post(`${url}/magic-link`, { data })
  await press('Get a sign-in link')
  await sees('#link-note.bad', /10 sign-in links an hour for this email.*Try again in (59|60) minutes/)
})

test('a sign-in takes the news of an earlier logout off the page', async () => {
  await signIn()
  await press('Get a sign-in link')
  await press('Log out everywhere')
  await sees('#logout-result.good', /^Ended 1 session of/)
  await press('Open it here')
  await isEmpty('#logout-result')
})

test('a link that has expired is taken off the page', async () => {
  await press('Get a sign-in link')
  await sql.query('UPDATE school.links SET expires = now()')
  await press('Open it on the phone')
  await sees('#link-note.bad', /used or has expired\.$/)
  expect(await page.locator('#link-actions').isHidden()).toBe(true)
})

test('with Redis cut every control tells the truth, and neither the link nor the minutes are lost', async () => {
  await page.getByLabel('Lesson').selectOption('8')
  await press('Get a sign-in link')
  await press('Cut the link')
  for (const [button, result, text] of [
    ['Get a sign-in link', '#link-note', /^No new link. Redis was unavailable/],
    ['Open it on the phone', '#link-note', /^The sign-in failed. Redis was unavailable/],
    ['Open it here', '#link-note', /^The sign-in failed. Redis was unavailable/],
    ['Send a burst', '#burst-result', /^The burst stopped. Redis was unavailable/],
    ['Send 200 requests', '#stampede-result', /^200 answers.*only when it is back/],
    ['Study 5 minutes', '#study-result', /^5 minutes are not counted yet/],
    ['Study 5 minutes', '#study-result', /^10 minutes are not counted yet/],
  ]) {
    await press(button)
    await sees(`${result}.bad`, text)
  }
  expect(await page.locator('.dot').count()).toBe(0)
  await page.screenshot({ path: 'build/page-in-outage.png', fullPage: true })

  await page.reload()
  await sees('#study-result.bad', /^10 minutes are not counted yet/)
  await press('Restore the link')
  await sees('#study-result.good', /^10 minutes counted/)
  await press('Open it here')
  await sees('#browser', /Signed in/)
  await sees('#top-ten', /Invalidation\s*10/)
})

describe('study time that waits', () => {
  test('outlasts its tab, and two other tabs send it once', async () => {
    await page.getByLabel('Lesson').selectOption('9')
    const repair = await fail(/^\/health$/, { json: { redis: 'down' } })
    for (let index = 0; index < 3; index++) await press('Study 5 minutes')
    await sees('#study-result.bad', /^15 minutes are not counted yet/)
    await page.close()

    let requests = 0
    context.on('request', (request) => request.url().endsWith('/study') && requests++)
    await openTab()
    page = await openTab()
    await sees('#study-result.bad', /^15 minutes are not counted yet/)
    await repair()
    await sees('#study-result.good', /^15 minutes counted\.$/)
    await until(async () => (await secondsOf(9)) === 900)
    expect(requests).toBe(3)
  })

  test('is not sent again if a reload cut off the answer', async () => {
    await page.getByLabel('Lesson').selectOption('10')
    const { pass, reached } = gate()
    await page.route(`${url}/study`, (route) => route.fetch().then(pass), { times: 1 })
    await press('Study 5 minutes')
    await reached
    await page.reload()
    await sees('#study-result.bad', /^5 minutes were not confirmed/)
    await until(async () => (await secondsOf(10)) === 300)
  })
})

test.each([
  ['a logout', '/me', 'Log out everywhere', '#browser', /Signed out/],
  ['an UPDATE', '/lessons/1', 'Run the UPDATE', '#lesson', /The newest title/],
  ['a turn of the switch', '/tour/link', 'Cut the link', '#link', /Restore the link/],
])(
  'a poll that is answered after %s does not bring the old state back',
  async (_name, path, button, selector, text) => {
    await signIn()
    await page.getByLabel('New title').fill('The newest title')
    const held = await holdAnswer(path)
    try {
      await press(button)
      await sees(selector, text)
      const texts = await watch(selector)
      // The poll that was held asks again only after it has dealt with its answer.
      const late = page.waitForResponse(url + path)
      held.open()
      await late
      await page.waitForRequest(url + path)
      await page.waitForRequest(url + path)
      expect(await texts()).toEqual([])
    } finally {
      await page.request.post(`${url}/tour/link`, { data: { cut: false } })
      await until(async () => (await page.request.get(`${url}/tour/probe/session`)).ok())
    }
  },
)

test('a kept link says whose it is, whatever the field holds now, and after a reload', async () => {
  const whose = new RegExp(`link for visitor${visitors}@example.com`)
  await press('Get a sign-in link')
  await page.getByLabel('Email').fill('other@example.com')
  await fail(/^\/magic-link$/, FAILURES[0][1])
  await press('Get a sign-in link')
  await sees('#link-path', whose)
  await page.reload()
  await sees('#link-path', whose)
  await press('Open it on the phone')
  await sees('#link-note.good', `The phone signed in as visitor${visitors}@example.com.`)
})

test.each(['Log out the phone', 'Log out everywhere'])(
  '"%s" works when only the phone is signed in',
  async (button) => {
    await press('Get a sign-in link')
    await press('Open it on the phone')
    await sees('#phone', /Signed in/)
    await press(button)
    await sees('#phone', /Signed out/)
    expect(await page.getByRole('button', { name: 'Log out' }).count()).toBe(0)
  },
)

test('with two accounts, each logout names its own and leaves the other', async () => {
  await signIn()
  await page.getByLabel('Email').fill('second@example.com')
  await press('Get a sign-in link')
  await press('Open it on the phone')
  await sees('#account-name', `visitor${visitors}@`)
  await press('Log out everywhere')
  await sees('#logout-result.good', `Ended 1 session of visitor${visitors}@`)
  await sees('#phone', /Signed in as second@/)
  await sees('#account-name', /second@/)
})

test('a title of only spaces is refused, and one with spaces around it is shown', async () => {
  await page.getByLabel('New title').fill('   ')
  await press('Run the UPDATE')
  await sees('#edit-result.bad', /^The UPDATE failed. Give a title/)
  await page.getByLabel('New title').fill(' Strings, padded ')
  await press('Run the UPDATE')
  await sees('#edit-result.good', /after the commit/)
})
