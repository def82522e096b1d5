module.exports = {
  roots: ['<rootDir>/test', '<rootDir>/examples/recipes'],
  transform: {},
  setupFilesAfterEnv: ['<rootDir>/test/support/setup.js'],
  testTimeout: 60_000,
  // The tests mostly wait for servers, so more files than cores can run at once.
  maxWorkers: 3,
}
