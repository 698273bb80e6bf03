-- The built-in behaviour: every option at its default, and no hooks. Copy this file to start your own.
return {}
