// Holds one round's history against the five promises, and three more rules.
const { invalidationsAreFinal, oneLoadPerColdKey } = require('./rules/caches')
const { dataStaysWhole, nobodySeesAnothersData } = require('./rules/data')
const { isUndisturbed } = require('./rules/history')
const { limitsAreExact } = require('./rules/limits')
const { healthyRedisIsUsed, nothingHangs } = require('./rules/outages')
const { logoutsAreFinal } = require('./rules/sessions')

const RULES = [
  logoutsAreFinal,
  limitsAreExact,
  invalidationsAreFinal,
  oneLoadPerColdKey,
  nothingHangs,
  healthyRedisIsUsed,
  nobodySeesAnothersData,
  dataStaysWhole,
]

/** The first broken rule of a round, with the operations and reports that show it. */
function check(history) {
  for (const [index, violations] of RULES.entries()) {
    for (const [what, ...steps] of violations(history)) return { rule: index + 1, what, steps }
  }
}

module.exports = { check, isUndisturbed }
