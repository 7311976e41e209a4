"""Pure functions: from a claim and its class to a request, and from the driver's reply to a PV."""
