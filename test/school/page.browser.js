// This leaves screenshots in build/.
const { until } = require('../support')
const { launchBrowser } = require('./browser')
const { startSchool } = require('./serve')

let page
const complaints = []

beforeAll(async () => {
  const url = await (await startSchool()).instance()
  const browser = await launchBrowser()
  page = await browser.newPage({ viewport: { width: 1280, height: 900 } })
  page.on('pageerror', (error) => complaints.push(error.message))
  page.on('request', (request) => request.url().startsWith(url) || complaints.push(request.url()))
  await page.goto(url)
  await sees('#browser', /Signed out/)
})
afterEach(() => expect(complaints).toEqual([]))

const sees = (selector, text) => page.locator(selector).filter({ hasText: text }).first().waitFor()

/** By keyboard alone: Tab until the button has the focus, then Enter. */
async function press(name) {
  const button = page.getByRole('button', { name })
  await until(async () => (await button.isVisible()) && (await button.getAttribute('aria-busy')) !== 'true')
  await until(async () => {
    await page.keyboard.press('Tab')
    return button.evaluate((node) => node === document.activeElement)
  })
  await page.keyboard.press('Enter')
}

async function signInOnBoth() {
  for (const [action, device] of [
    ['Open it here', '#browser'],
    ['Open it on the phone', '#phone'],
  ]) {
    await press('Get a sign-in link')
    await press(action)
    await sees(device, /Signed in as ada@example.com/)
  }
}

test('two devices sign in, are listed, and are logged out together', async () => {
  await signInOnBoth()
  await sees('#devices', /Browser.*Phone|Phone.*Browser/)
  await press('Log out everywhere')
  for (const device of ['#browser', '#phone']) await sees(device, /Signed out/)
  await sees('#logout-result.good', /^Ended 2 sessions of ada@example.com/)
  await sees('[data-channel="session:revoked"]', /^[1-9]/)
})

test('a burst shows what each algorithm passed and denied', async () => {
  await press('Send a burst')
  for (const figure of await page.locator('figure').all()) {
    await figure.getByText(/of 36 passed/).waitFor()
    const passed = await figure.locator('.passed').count()
    expect(passed).toBeGreaterThanOrEqual(10)
    // The burst takes 4 seconds, or longer on a busy machine.
    const seconds = Number.parseFloat(await page.locator('#axis-end').textContent())
    expect(passed).toBeLessThanOrEqual(10 + 5 * seconds)
  }
  expect(await page.locator('figure').count()).toBe(4)
  await sees('[data-channel="rate-limit:denied"]', /^[1-9]/)
})

test('a lesson edited in SQL changes, and its title stays text', async () => {
  for (const title of ['<img src=x onerror=alert(1)>', 'Strings, second edition']) {
    await page.getByLabel('New title').fill(title)
    await press('Run the UPDATE')
    await sees('#lesson', title)
    expect(await page.locator('img').count()).toBe(0)
  }
})

test('200 requests at a cold lesson make one query', async () => {
  await press('Send 200 requests')
  await sees('#stampede-result', /^200 answers, 1 query/)
})

test('study time reaches the top ten', async () => {
  await press('Study 5 minutes')
  await sees('#study-result.good', /^5 minutes counted/)
  await sees('#recent', /Strings/)
  await sees('#top-ten', /Strings.*5\s*1$/)
})

test('with the link cut each part follows its policy, and nobody is signed out', async () => {
  await signInOnBoth()
  await press('Cut the link')
  await sees('table', /down, .*Session.*503, \d.*guest\s*200,.*local.*200,.*deny.*503,.*Cache.*200 loaded/s)
  await sees('#browser', /503/)
  await press('Restore the link')
  await sees('table', /up, .*Session.*200,.*guest\s*200,.*local.*200,.*deny.*200,.*Cache.*200 hit/s)
  await sees('#browser', /Signed in/)
  await sees('[data-channel="redis:recovery"]', /^[1-9]/)
  await until(async () => (await page.locator('.bad').count()) === 0)
})

test("the kit's command runs against the demo's Redis", async () => {
  for (const [button, output] of [
    ['sessions list', /iPhone/],
    ['status', /Redis is up.*sessions/s],
    ['limits top', /127\.0\.0\.1/],
  ]) {
    await press(button)
    await sees('#terminal', output)
  }
})

test("it fits a phone's width", async () => {
  await page.screenshot({ path: 'build/page.png', fullPage: true })
  await page.setViewportSize({ width: 360, height: 740 })
  await page.screenshot({ path: 'build/page-on-phone.png', fullPage: true })
  expect(await page.evaluate(() => document.documentElement.scrollWidth)).toBe(360)
})
