"""One compressed field, from its pages to the array that users see; and what every layer shares."""
