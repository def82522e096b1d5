// What the API check may find, because users gain by it. Each entry is a pattern for the findings, and words from the
// passage of CHANGELOG.md that gives the upgrade step.
module.exports = [
  [/logoutAll\(\) may now be number/, '`logoutAll` resolves with the'],
  // The cookie is made secure, where it was warned of.
  [/ErrorCode no longer accepts "ERK_INSECURE_COOKIE"/, '`ERK_INSECURE_COOKIE` is gone'],
  // A handler that calls the keyGenerator of its options sees the wider type.
  [/keyGenerator\(\) may now be/, 'A key may be any'],
  // Neither is a mistake any more.
  [/ErrorCode no longer accepts "ERK_LIMITER_IN_HANDLER"/, '`ERK_LIMITER_IN_HANDLER` is gone'],
  [/ErrorCode no longer accepts "ERK_MIXED_KEYS"/, '`ERK_MIXED_KEYS` is gone'],
  // '1M' is refused, where it was warned of.
  [/ErrorCode no longer accepts "ERK_AMBIGUOUS_DURATION"/, '`ERK_AMBIGUOUS_DURATION` is gone'],
  // The type says what really comes back.
  [/may now be Cached</, 'Results have the type `Cached<T>`'],
  // An array stored rows in the database's order under the wrong keys.
  [/getOrLoadMany\(#2\)\(\) no longer accepts ReadonlyArray/, 'returns a Map of the keys that it was given'],
  // Only a type that must list every event is affected.
  [/KitEvents.express-redis-kit:cache:invalidated is now required/, 'New: the [`cache:invalidated`]'],
]
