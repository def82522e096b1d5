import './command.mjs'
import { call, keepShowing } from './helpers.mjs'
import './lessons.mjs'
import './limits.mjs'
import './outage.mjs'
import './sessions.mjs'
import './study.mjs'

keepShowing({
  read: () => call('/tour/figures'),
  draw({ body }) {
    for (const cell of document.querySelectorAll('[data-channel]')) cell.textContent = body[cell.dataset.channel]
  },
  errorId: 'figures-error',
  failure: 'These figures are out of date.',
})
