module.exports = {
  ...require('./checkout'),
  ...require('./cleanup'),
  ...require('./instances'),
  ...require('./postgres'),
  ...require('./proxy'),
  ...require('./redis'),
  ...require('./waiting'),
}
